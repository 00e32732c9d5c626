"""What `raysft plan` expects of a GPU's memory, against a trace of the real job. It needs no GPU.

    python -m benchmarks.trace configs/r1-llama-70b-qlora-8.yaml lora.rank=64 --length 512

With no recipe it takes all in configs/.
"""

import argparse
import json
import os
import sys
from itertools import product
from pathlib import Path

from orchestrator import InputError
from orchestrator.cli.terminal import quiet_libraries
from orchestrator.planning.hardware import GIB

RECIPES = Path(__file__).parents[2] / "configs"
HEADINGS = ("Recipe", "Row's tokens", "Rows", "Planned", "Traced", "Error")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.trace",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("words", nargs="*", metavar="RECIPE or KEY=VALUE")
    add("--configs", type=Path, help="folders with a config.json, named as the models' names end")
    add(
        "--length",
        type=_count,
        action="append",
        help="a row's tokens, if not the recipe's; repeatable",
    )
    add("--gpu-memory", type=_count, help="in GiB; else what the recipe's first line names, or 80")
    add("--gpus-per-node", type=_count, default=8)
    add(
        "--linear-kernels",
        action="store_true",
        help="as with flash-linear-attention and causal-conv1d",
    )
    add("--blind-test", action="store_true", help="trace that, and not the training")
    add(
        "--explain",
        type=_count,
        default=0,
        metavar="N",
        help="list the peak's N largest kinds of tensor",
    )
    add("--json", action="store_true", help="a line for each trace")
    options = parser.parse_intermixed_args()
    if options.configs and not options.configs.is_dir():
        parser.error(f"--configs: {options.configs} is not a folder")
    return options


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def main() -> None:
    options = parse()
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")
    quiet_libraries()  # Before they are imported.
    from benchmarks.trace.cases import Case, measure

    overrides = [word for word in options.words if "=" in word]
    recipes = [Path(word) for word in options.words if "=" not in word]
    if not options.json:
        _print_row(*HEADINGS)
        _print_row(*["---"] * len(HEADINGS))
    for recipe, length in product(
        recipes or sorted(RECIPES.glob("*.yaml")), options.length or [None]
    ):
        result = measure(
            Case(
                recipe,
                overrides,
                length,
                options.configs,
                options.gpu_memory,
                options.gpus_per_node,
                options.linear_kernels,
                options.blind_test,
            )
        )
        planned, traced = result.planned / GIB, result.traced and result.traced.size / GIB
        if options.json:
            line = {"recipe": recipe.stem, "length": result.length, "setup": result.setup}
            print(json.dumps({**line, "planned_gib": planned, "traced_gib": traced}), flush=True)
            continue
        found = (f"{traced:.1f} GiB", f"{planned / traced - 1:+.0%}") if traced else ("", "")
        _print_row(recipe.stem, f"{result.length:,}", result.setup, f"{planned:.1f} GiB", *found)
        if options.explain and result.traced:
            print(
                "  Planned:", ", ".join(f"{name} {n / GIB:.2f}" for name, n in result.parts.items())
            )
            for kind, count, size in result.traced.tensors[: options.explain]:
                print(f"  {size / GIB:8.3f} GiB in {count:4} x {kind}", flush=True)


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
