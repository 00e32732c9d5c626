import pytest

from orchestrator.runs.output import lasting_output


@pytest.mark.parametrize("lasting", ["/mnt/runs", "s3://bucket/runs"])
def test_output_in_a_jobs_working_directory_is_moved_and_said(
    terminal, make_config, monkeypatch, lasting
):
    monkeypatch.setenv("RAYSFT_OUTPUT", lasting)
    unpacked = "/tmp/ray/session_1/runtime_resources/working_dir_files/_ray_pkg_1/runs"
    assert str(lasting_output(make_config(f"output={unpacked}"))) == lasting
    assert f"The run goes to {lasting}" in terminal.warnings[0]
    assert lasting_output(config := make_config()) == config.output
