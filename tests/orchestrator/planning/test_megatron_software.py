"""The list of ms-swift's arguments, against the library."""

import dataclasses
from importlib import metadata
from pathlib import Path

import pytest

from orchestrator import InputError, events
from orchestrator.planning.megatron import software
from tests.support.gloo import run_on

TABLE = Path(software.__file__).with_name(software.ARGUMENTS_FILE)


def arguments_of_ms_swift(_worker, ranks):
    if ranks.device.type == "cpu":
        from trainers.megatron import cpu

        cpu.install()
    from swift.megatron import MegatronSftArguments

    return sorted(field.name for field in dataclasses.fields(MegatronSftArguments) if field.init)


def test_the_list_is_that_of_the_installed_ms_swift(tmp_path):
    real = [metadata.version("ms-swift"), *run_on(1, arguments_of_ms_swift, megatron=True)]
    (fresh := tmp_path / TABLE.name).write_text("\n".join(real) + "\n")
    assert TABLE.read_text().split() == real, f"Copy {fresh} to {TABLE}."


def test_an_unknown_argument_is_refused_only_by_the_version_that_is_listed(
    make_config, monkeypatch
):
    config = make_config("parallel={engine: megatron, megatron: {moe_permute_fuson: true}}")
    with pytest.raises(InputError, match="Did you mean moe_permute_fusion") as refusal:
        software.check_pass_through(config)
    monkeypatch.setattr(metadata, "version", lambda _: "4.6.99")
    monkeypatch.setattr(events, "warn", (warnings := []).append)
    software.check_pass_through(config)
    assert warnings == [str(refusal.value)]
