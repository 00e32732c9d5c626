"""The `raysft` command, called in this process."""

import signal
import sys
from dataclasses import dataclass
from unittest import mock

import yaml

from orchestrator.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str


def raysft(capsys, *arguments):
    capsys.readouterr()
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        with mock.patch.object(sys, "argv", ["raysft", *map(str, arguments)]):
            main()
    except SystemExit as ending:
        return Result(ending.code, *capsys.readouterr())
    finally:
        signal.signal(signal.SIGTERM, on_terminate)


def write_config(config, path):
    path.write_text(yaml.safe_dump(config.model_dump(mode="json")))
    return path
