"""The lines that describe a run as it starts and ends."""

from typing import Any

from orchestrator.terminal import Terminal, amount


def engine_name(parallel: dict[str, Any]) -> str:
    if parallel["engine"] == "megatron":
        axes = (f"{axis.upper()} {parallel[axis]}" for axis in ("tp", "pp", "ep"))
        return f"Megatron {' x '.join(axes)}"
    return f"ZeRO-{parallel['zero']}" if parallel["zero"] else str(parallel["engine"]).upper()


def show_inputs(record: dict[str, Any], terminal: Terminal) -> None:
    splits = ", ".join(
        f"{counts['kept']:,} {name}{' (held out)' if counts['held_out'] else ''}"
        for name, counts in record["data"].items()
    )
    batch = record["config"]["train"]["global_batch"]
    terminal.say(f"{record['name']}: {record['model']['path']}", "bold")
    terminal.say(f"Rows: {splits}. {record['schedule']['steps']:,} steps of {batch}.")


def show_setup(record: dict[str, Any], terminal: Terminal) -> None:
    setup, hardware, parallel = record["setup"], record["hardware"], record["config"]["parallel"]
    engine = engine_name(parallel)
    device = hardware[0]["device"] if hardware[0]["gpu"] else "CPU"
    rows = "packed rows" if setup["packed"] else "padded rows"
    rows += ", shared prefixes once" * setup["shared_prefixes"]
    recompute = "on" if setup["recompute"] else "off"
    terminal.say(
        f"{engine} on {len(hardware)} x {device}, {setup['dtype']}, {rows}, recompute {recompute}."
    )

    def listed(counts: dict[str, int]) -> str:
        by_count: dict[int, list[str]] = {}
        for name, count in counts.items():
            by_count.setdefault(count, []).append(name)
        return "; ".join(f"{count} x {', '.join(names)}" for count, names in by_count.items())

    base, trained = setup["base_parameters"], setup["trainable_parameters"]
    line = f"Training {amount(trained)} parameters of {amount(base)}."
    if setup["lora_modules"]:
        line += f" LoRA on {listed(setup['lora_modules'])}."
    if setup["saved_modules"]:
        line += f" Trained whole: {listed(setup['saved_modules'])}."
    if setup["expert_parameters"] and not record["config"]["train"]["router"]:
        line += " The routers are frozen."
    terminal.say(line)
    if quantized := setup["quantized_parameters"]:
        terminal.say(
            f"NF4 holds {amount(quantized)} parameters, {quantized / base:.0%} of the model."
        )
        if experts := setup["expert_parameters"]:
            terminal.warn(
                f"NF4 does not shrink fused experts, which are {experts / base:.0%} of this model. "
                "If memory is short, shard them: parallel.engine=fsdp."
            )


def show_validation(metrics: dict[str, Any], terminal: Terminal) -> None:
    terminal.say(
        f"step {metrics['step']:>5}  validation loss {metrics['val_loss']:.4f}  "
        f"token accuracy {metrics['val_token_accuracy']:.1%}"
    )
