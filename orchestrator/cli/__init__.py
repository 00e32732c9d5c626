"""The `raysft` command. Each command imports its heavy libraries only when it runs."""

import signal
import sys
from collections.abc import Callable

import typer

from orchestrator.cli import data, diagnosis, importing, report, results, submit, training
from orchestrator.errors import InputError, RunFailed
from orchestrator.extras import naming_missing_extras

app = typer.Typer(
    help="Fine-tune language models on Ray: from chat data to a blind-tested adapter.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_PANELS: dict[str, dict[str, Callable[..., None]]] = {
    "Prepare": {"data": data.data, "plan": training.plan, "import": importing.import_config},
    "Train": {"train": training.train, "sweep": training.sweep, "submit": submit.submit},
    "Check a cluster": {"doctor": diagnosis.doctor, "netbench": diagnosis.netbench},
    "Use the result": {
        "runs": results.runs,
        "report": report.report,
        "eval": training.evaluate,
        "chat": results.chat,
        "export": results.export,
    },
}
for panel, commands in _PANELS.items():
    for name, command in commands.items():
        app.command(name, rich_help_panel=panel)(command)


def main() -> None:
    # Schedulers ask a job to end with SIGTERM; it should end as tidily as on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with naming_missing_extras():
            app(prog_name="raysft")
    except (InputError, RunFailed) as error:
        from orchestrator.terminal import Terminal

        Terminal(to_stderr=True).error(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
