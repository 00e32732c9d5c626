"""The `raysft` command. Each command imports its heavy libraries only when it runs."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import data, diagnosis, importing, results, submit, training
from orchestrator.cli.help import EXAMPLES, Command, Group
from orchestrator.cli.streams import Forgiving, forgive_standard_streams
from orchestrator.cli.terminal import Terminal
from orchestrator.errors import InputError, RunFailed
from orchestrator.extras import naming_missing_extras
from orchestrator.versions import versions

if TYPE_CHECKING:
    from orchestrator.pool.protocol import NewPool

app = typer.Typer(
    help="Fine-tune language models on Ray: from chat data to a blind-tested adapter.",
    no_args_is_help=True,
    cls=Group,
    epilog="To begin: raysft train examples/triage/train.yaml",
    pretty_exceptions_enable=False,
)
_PANELS: dict[str, dict[str, Callable[..., None]]] = {
    "Prepare": {
        "data": data.data,
        "plan": training.plan,
        "import": importing.import_config,
        "schema": data.schema,
    },
    "Train": {"train": training.train, "sweep": training.sweep, "submit": submit.submit},
    "Check a cluster": {"doctor": diagnosis.doctor, "netbench": diagnosis.netbench},
    "Use the result": {
        "runs": results.runs,
        "report": results.report,
        "eval": training.evaluate,
        "chat": results.chat,
        "predict": results.predict,
        "export": results.export,
        "clean": results.clean,
    },
}
for panel, commands in _PANELS.items():
    for name, command in commands.items():
        example = f"Example: {EXAMPLES[name]}"
        app.command(name, cls=Command, epilog=example, rich_help_panel=panel)(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"raysft {versions().get('raysft', '(not installed)')}")
        raise typer.Exit


@app.callback()
def _before(
    context: typer.Context,
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    if context.invoked_subcommand in ("train", "sweep", "eval", "predict", "export"):
        # As under nohup. Ray's processes inherit it.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    elif context.invoked_subcommand == "chat" and isinstance(sys.stdout, Forgiving):
        sys.stdout.on_loss = sys.exit  # Its output is all its work.


def _restart_in_utf8() -> None:
    """Where Python was told to keep to an ASCII locale, no name outside ASCII could be a file's."""
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONUTF8": "1"})


def main(arguments: Sequence[str] | None = None, new_pool: "NewPool | None" = None) -> None:
    _restart_in_utf8()
    forgive_standard_streams()
    # Schedulers ask a job to end with SIGTERM; it should end as tidily as on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with naming_missing_extras():
            app(arguments, prog_name="raysft", obj=new_pool)
    except (InputError, RunFailed) as error:
        Terminal(to_stderr=True).error(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
