"""The `raysft` command. Each command imports its heavy libraries only when it runs."""

import signal
import sys

import typer

from orchestrator.cli import data, training
from orchestrator.errors import InputError, RunFailed

app = typer.Typer(
    help="Fine-tune language models on Ray: from chat data to a blind-tested adapter.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(training.train)
app.command()(training.sweep)
app.command()(training.plan)
app.command()(data.data)
app.command("eval")(training.evaluate)


from orchestrator.cli.submit import submit  # TEMP
app.command()(submit)  # TEMP
def main() -> None:
    # Schedulers ask a job to end with SIGTERM; it should end as tidily as on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="raysft")
    except (InputError, RunFailed) as error:
        from orchestrator.terminal import Terminal

        Terminal(to_stderr=True).error(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
