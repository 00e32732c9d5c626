"""The `raysft` command, called in this process."""

import signal
from dataclasses import dataclass

import yaml

from orchestrator.cli import main
from tests.support.gloo import GlooPool


@dataclass
class Result:
    status: int
    out: str
    err: str


def raysft(capsys, *arguments, new_pool=GlooPool):
    """With `new_pool=None`, its workers are Ray's."""
    capsys.readouterr()
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        main([*map(str, arguments)], new_pool)
    except SystemExit as ending:
        return Result(ending.code, *capsys.readouterr())
    finally:
        signal.signal(signal.SIGTERM, on_terminate)


def write_config(config, path):
    path.write_text(yaml.safe_dump(config.model_dump(mode="json")))
    return path
