"""The lines that describe a run as it starts and ends."""

from dataclasses import dataclass

from orchestrator.cli.display.blind_test import show_blind_test, show_served
from orchestrator.cli.terminal import Terminal
from orchestrator.runs.events import (
    RunFinished,
    RunStarted,
    Tested,
    TestedServed,
    Validated,
    WorkersReady,
)
from orchestrator.runs.record import Record
from orchestrator.wording import amount, engine_name, recompute_in_words

SHOWN_SHARES = {"val_token_accuracy": "token accuracy", "val_reward_accuracy": "pairs ranked right"}


@dataclass
class RunView:
    terminal: Terminal

    def __call__(self, event: object) -> None:
        match event:
            case RunStarted(record):
                _show_inputs(record, self.terminal)
            case WorkersReady(record):
                _show_setup(record, self.terminal)
            case Validated(metrics):
                line = f"step {metrics['step']:>5}  validation loss {metrics['val_loss']:.4f}"
                for name, title in SHOWN_SHARES.items():
                    line += f"  {title} {metrics[name]:.1%}" if name in metrics else ""
                self.terminal.say(line)
            case Tested(scores):
                show_blind_test(scores, self.terminal)
            case TestedServed(served):
                show_served(served, self.terminal)
            case RunFinished(record, result):
                _show_result(record, result, self.terminal)


def _show_inputs(record: Record, terminal: Terminal) -> None:
    splits = ", ".join(
        f"{counts.kept:,} {name}{' (held out)' if counts.held_out else ''}"
        for name, counts in record.data.splits.items()
    )
    batch = record.config.train.global_batch
    terminal.say(f"{record.name}: {record.model.path}", "bold")
    if record.lineage:
        terminal.say(f"Starting from {record.lineage[-1].name}.")
    if (train := record.config.train).objective != "sft":
        terminal.say(
            f"{train.objective.upper()} with beta {train.beta:g}, at a learning rate of {train.lr:g}."
        )
    terminal.say(f"Rows: {splits}. {record.schedule.steps:,} steps of {batch}.")


def _show_setup(record: Record, terminal: Terminal) -> None:
    setup, hardware, parallel = record.setup, record.hardware, record.config.parallel
    assert setup and hardware
    engine = engine_name(parallel.model_dump())
    device = hardware[0].device if hardware[0].gpu else "CPU"
    rows = "packed rows" if setup.packed else "padded rows"
    rows += ", shared prefixes once" * setup.shared_prefixes
    recompute = recompute_in_words(setup.recompute, record.plan.kept_layers if record.plan else 0)
    terminal.say(f"{engine} on {len(hardware)} x {device}, {setup.dtype}, {rows}, {recompute}.")

    def listed(counts: dict[str, int]) -> str:
        by_count: dict[int, list[str]] = {}
        for name, count in counts.items():
            by_count.setdefault(count, []).append(name)
        return "; ".join(f"{count} x {', '.join(names)}" for count, names in by_count.items())

    base, trained = setup.base_parameters, setup.trainable_parameters
    line = f"Training {amount(trained)} parameters of {amount(base)}."
    if setup.lora_modules:
        line += f" LoRA on {listed(setup.lora_modules)}."
    if setup.saved_modules:
        line += f" Trained whole: {listed(setup.saved_modules)}."
    if setup.expert_parameters and not record.config.train.router:
        line += " The routers are frozen."
    terminal.say(line)
    if quantized := setup.quantized_parameters:
        terminal.say(
            f"NF4 holds {amount(quantized)} parameters, {quantized / base:.0%} of the model."
        )


def _show_result(record: Record, result: str, terminal: Terminal) -> None:
    if record.blind_test:
        show_blind_test(record.blind_test, terminal)
        if leaked := record.leaked_rows(record.blind_test):
            terminal.say(
                f"{leaked:,} of those rows were trained on. `raysft eval` leaves them out."
            )
    else:
        terminal.say(
            "No blind test: a lower loss is not proof. Give data.test or data.test_fraction, or use `raysft eval`."
        )
    best = record.best
    assert best is not None
    terminal.say(f"Best step {best.step}, validation loss {best.val_loss:.4f}: {result}", "bold")
