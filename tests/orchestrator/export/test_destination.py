import json
import shutil

from tests.support.cli import raysft
from tests.support.tiny import CHATML


def test_only_an_untouched_export_is_overwritten(trained, capsys, tmp_path):
    run, target = trained(), tmp_path / "ship"

    def export(*arguments):
        return raysft(capsys, "export", run.folder, "--to", target, *arguments)

    assert export().status == 0
    assert export("--merge").status == 0
    assert not (target / "adapter_config.json").exists() and not list(target.glob(".*"))
    assert json.loads((target / "generation_config.json").read_text())["eos_token_id"] == [2]
    (target / "README.md").write_text("my own words")
    refused = export("--merge")
    assert refused.status == 2 and "holds README.md" in refused.err
    assert (target / "README.md").read_text() == "my own words"
    too_long = tmp_path / ("x" * 300)
    for taken in (run.record["model"]["path"], run.folder, run.folder / "record.json", too_long):
        assert raysft(capsys, "export", run.folder, "--merge", "--to", taken).status == 2
    assert "Add --merge" in raysft(capsys, "export", run.folder, "model.dtype=float16").err


def test_no_folder_of_an_earlier_export_is_left(trained, capsys, tmp_path):
    run = trained(noise=0)
    (extra := run.folder / "adapter/additional_chat_templates").mkdir()
    (extra / "tool_use.jinja").write_text(CHATML)
    assert raysft(capsys, "export", run.folder).status == 0
    shutil.rmtree(extra)
    assert raysft(capsys, "export", run.folder).status == 0
    assert not (run.folder / "export" / extra.name).exists()
