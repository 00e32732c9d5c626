"""The commands that use what runs have delivered."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.command import running
from orchestrator.cli.options import (
    AsJson,
    MaxNewTokens,
    RunPath,
    Seed,
    Temperature,
    TestOverrides,
    TopK,
    TopP,
    Verbose,
    pool_of,
    print_json,
)
from orchestrator.cli.terminal import showing
from orchestrator.runs.names import TRAIN_TOKENS, VALIDATION_TOKENS

BaseOverrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="model.path, if the base has moved, or model.dtype."
    ),
]


def chat(
    run: RunPath,
    overrides: BaseOverrides = None,
    base: Annotated[bool, typer.Option("--base", help="Show the base's answer beside it.")] = False,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="By default, the training data's own.")
    ] = None,
    max_new_tokens: MaxNewTokens = 512,
    temperature: Temperature = 0,
    top_p: TopP = 1,
    top_k: TopK = None,
    seed: Seed = 0,
) -> None:
    """Talk to a run's result. When piped, each line is a prompt."""
    with showing(to_stderr=True) as terminal:
        from orchestrator.cli.chat import converse
        from orchestrator.config.sampling import checked_sampling
        from orchestrator.runs.copies import local_run
        from orchestrator.workflows.chat import start_chat

        sampling = checked_sampling(temperature, top_p, top_k, seed)
        path = local_run(run, *([TRAIN_TOKENS] if system is None else []))
        session = start_chat(
            path,
            overrides or (),
            base,
            system,
            max_new_tokens,
            interactive=sys.stdin.isatty(),
            sampling=sampling,
        )
        converse(session, terminal)


def predict(
    context: typer.Context,
    run: RunPath,
    prompts: Annotated[str, typer.Argument(metavar="FILE", help="Rows as in data.test.")],
    overrides: TestOverrides = None,
    base: Annotated[bool, typer.Option("--base", help="Ask the base model instead.")] = False,
    max_new_tokens: MaxNewTokens = 512,
    temperature: Temperature = 0,
    top_p: TopP = 1,
    top_k: TopK = None,
    seed: Seed = 0,
    verbose: Verbose = False,
) -> None:
    """Answer a file of prompts on the cluster's workers, or go on with that."""
    from orchestrator.config.sampling import checked_sampling

    sampling = checked_sampling(temperature, top_p, top_k, seed)
    with running(verbose=verbose):
        from orchestrator.workflows.predict import predict_run

        predict_run(
            run,
            prompts,
            overrides or (),
            sampling=sampling,
            max_new_tokens=max_new_tokens,
            base=base,
            new_pool=pool_of(context),
        )


def export(
    run: RunPath,
    overrides: BaseOverrides = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge it into the base.")] = False,
    gguf: Annotated[
        bool, typer.Option("--gguf", help="Merge it, for llama.cpp and Ollama.")
    ] = False,
    gguf_type: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Such as q8_0 or q4_k_m. By default f16.")
    ] = None,
    to: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="By default, export/, merged/ or gguf/ in the run."),
    ] = None,
    push: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Upload it to the Hugging Face Hub.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Let anyone see what is pushed.")
    ] = False,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Do not load it to compare it with the run.")
    ] = False,
) -> None:
    """Write the adapter, or a merged model, with tokenizer, template and model card."""
    with showing():
        from orchestrator.runs.copies import local_run, place_here
        from orchestrator.workflows.export import export_run

        form = gguf_type or ("f16" if gguf else None)
        to = to or place_here(run, "gguf" if form else "merged" if merge else "export")
        export_run(
            local_run(run, VALIDATION_TOKENS),
            overrides or (),
            merge=merge,
            to=to,
            gguf=form,
            push=push,
            public=public,
            check=not no_check,
        )


def runs(
    output: Annotated[
        str, typer.Argument(metavar="[OUTPUT]", help="The folder or URI that holds them.")
    ] = "runs",
    as_json: AsJson = False,
) -> None:
    """List runs and sweeps, with status, best loss and blind score."""
    from orchestrator.cli.display.runs import show_runs
    from orchestrator.runs.copies import local_records
    from orchestrator.workflows.listing import list_runs

    with showing(to_stderr=as_json) as terminal:
        found = list_runs(folder := local_records(output))
        if folder != Path(output):
            for run in found:
                run["path"] = run["path"].replace(str(folder), output.rstrip("/"))
        if as_json:
            print_json(found)
        else:
            show_runs(found, folder, terminal)


def report(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="A run's or a sweep's folder; several are compared."),
    ],
    to: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="By default RUN/report.html, or comparison.html here."),
    ] = None,
    share: Annotated[
        bool, typer.Option("--share", help="Leave out samples, host names and paths.")
    ] = False,
) -> None:
    """Draw a run or a sweep as one HTML file, or compare runs."""
    from orchestrator.runs.copies import local_run, place_here
    from orchestrator.workflows.report import make_report

    if len(runs) == 1:
        to = to or place_here(runs[0], "report-shared.html" if share else "report.html")
    with showing() as terminal:
        terminal.say(str(make_report([local_run(run) for run in runs], to, share=share)))


def clean(
    place: Annotated[
        str, typer.Argument(metavar="[OUTPUT]", help="A run, or the folder or URI that holds some.")
    ] = "runs",
    everything: Annotated[
        bool, typer.Option("--all", help="Also those that a longer run or sweep could go on from.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what it would free.")
    ] = False,
) -> None:
    """Delete the checkpoints of finished runs. Their results, curves and records stay."""
    with showing():
        from orchestrator.workflows.clean import clean as clean_runs

        clean_runs(place, everything=everything, dry_run=dry_run)
