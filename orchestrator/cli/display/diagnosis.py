"""The tables of `raysft doctor` and `raysft netbench`."""

from collections import Counter
from itertools import groupby
from typing import Any

from orchestrator.cli.terminal import Terminal

SCOPES = {"node": "within a node", "across": "across nodes", "all": "all workers"}
NODE_HEADINGS = (
    "node", "CPUs", "GPUs", "driver", "/dev/shm", "free disk", "RDMA", "output", "imports",
)  # fmt: skip


def show_examination(found: dict[str, Any], terminal: Terminal) -> None:
    nodes = [node for node in found["nodes"] if "error" not in node]
    terminal.table(NODE_HEADINGS, (_node_cells(node, found["output"]) for node in nodes), left=())
    if nodes:
        terminal.say(", ".join(map(" ".join, nodes[-1]["versions"].items())))
    if found["collective"]:
        show_links(found["collective"], terminal)
    for note in found["warnings"]:
        terminal.say(note)
    if not found["problems"]:
        terminal.say(
            f"No problem found{' in what was checked' * bool(found['warnings'])}.", "bold green"
        )


def show_links(lines: list[dict[str, Any]], terminal: Terminal) -> None:
    def heading(line: dict[str, Any]) -> str:
        network = f", network={line['network']}" if "network" in line else ""
        return (
            f"{line['ranks']} ranks, {SCOPES[line['scope']]}{network}: {_names(line['transports'])}"
        )

    for title, group in groupby(lines, heading):
        rows = (
            (
                line["collective"].replace("_", "-"),
                _size(line["bytes"]),
                f"{line['seconds'] * 1e3:,.3f} ms",
                f"{line['bus_bytes_per_second'] / 1e9:,.3f} GB/s",
            )
            for line in group
        )
        terminal.say(title, "bold")
        terminal.table(("collective", "size", "latency", "bus bandwidth"), rows, left=())


def show_scaling(lines: list[dict[str, Any]], terminal: Terminal) -> None:
    rows = (
        (
            x["workers"],
            x["network"],
            _names(x["transports"]),
            f"{x['step_seconds']:.3f} s",
            f"{x['scaling_efficiency']:.0%}",
        )
        for x in lines
    )
    terminal.table(("workers", "network", "transport", "step", "scaling efficiency"), rows, left=())


def _node_cells(node: dict[str, Any], output: str | None) -> tuple[Any, ...]:
    cards = Counter(gpu["name"] for gpu in node["gpus"])
    ports = Counter(f"{port['link']} {port['rate']}" for port in node["rdma"] if port["active"])
    shared, imports = node["shared_memory_gib"], node["imports"]
    return (
        node["address"],
        f"{node['resources']['cpu']:g}",
        _counted(cards) or f"{node['resources']['gpu']:g}",
        node["gpus"][0]["driver"] if cards else "none",
        "none" if shared is None else f"{shared:g} GiB",
        f"{node['disk_free_gib']:,.0f} GiB",
        _counted(ports) or "none",
        "not checked" if output is None else "FAILS" if node["storage_problem"] else "writes",
        "FAIL" if imports["failures"] else ", ".join(imports["features"]) or "none needed",
    )


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in counts.items())


def _names(transports: list[str]) -> str:
    names = ("gloo over TCP" if name == "gloo" else name for name in transports)
    return ", ".join(names) or "none seen"


def _size(size: int) -> str:
    return f"{size / 2**20:.0f} MiB" if size > 1000 * 2**10 else f"{size / 2**10:.0f} KiB"
