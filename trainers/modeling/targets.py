"""Resolves `lora.targets` and `lora.modules_to_save` to the names that they mean in one model."""

import difflib
from collections.abc import Iterable, Sequence

from transformers import PreTrainedModel

from trainers.modeling.module_map import ModuleMap, is_within

# How people name the experts' projections, from the time when each was a linear layer.
FUSED_NAMES = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}


class TargetError(ValueError):
    pass


def resolve_targets(
    model: PreTrainedModel, module_map: ModuleMap, targets: Sequence[str], saved: Sequence[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Suffixes that select exactly the linear layers, and the expert weights, that get LoRA."""
    groups = {
        "all-linear": module_map.linears + module_map.expert_parameters,
        "attention": module_map.attention_linears,
        "experts": [name for name in module_map.linears if ".experts." in name]
        + module_map.expert_parameters,
    }
    chosen: set[str] = set()
    for target in targets:
        found = groups.get(target)
        if found is None:
            found = matching(groups["all-linear"], target) + matching(
                module_map.expert_parameters, FUSED_NAMES.get(target, target)
            )
        if not found:
            known = [name for name, members in groups.items() if members]
            known += sorted({_leaf(name) for name in groups["all-linear"]})
            raise TargetError(
                _no_match(target, known)
                + " Embeddings, the head and norms belong in lora.modules_to_save;"
                + " the router is trained by train.router."
            )
        chosen.update(found)
    saved_names = [name for name, _ in model.named_modules() if any(map(name.endswith, saved))]
    chosen = {name for name in chosen if not is_within(name, saved_names)}
    if not chosen:
        raise TargetError(
            "lora.modules_to_save covers all of it; use `lora: null` to train all weights."
        )
    experts = chosen & set(module_map.expert_parameters)
    names = [name for name, _ in model.named_modules()]
    weights = [name for name, _ in model.named_parameters()]
    return shortest_suffixes(chosen - experts, names), shortest_suffixes(experts, weights)


def resolve_saved_modules(
    model: PreTrainedModel, module_map: ModuleMap, wanted: Sequence[str], *, routers: bool
) -> tuple[str, ...]:
    holders = [
        name
        for name, module in model.named_modules()
        if name and any(True for _ in module.parameters())
        and not is_within(name, module_map.other_towers)
    ]  # fmt: skip
    chosen = set(module_map.routers if routers else [])
    for suffix in wanted:
        found = matching(holders, suffix)
        if not found:
            leaves = {_leaf(name) for name in holders}
            raise TargetError(_no_match(suffix, sorted(n for n in leaves if not n.isdigit())))
        if any(is_within(layer, found) for layer in module_map.layers):
            raise TargetError(
                f"{suffix!r} holds whole layers; name their parts, or use `lora: null`."
            )
        if not routers and any(is_within(router, found) for router in module_map.routers):
            raise TargetError(f"{suffix!r} holds the router; set train.router: true to train it.")
        chosen.update(found)
    chosen = {name for name in chosen if not is_within(name, chosen - {name})}
    # PEFT matches these by bare endings, so that "norm" would take "input_layernorm" too.
    return shortest_suffixes(chosen, [name for name, _ in model.named_modules()], whole_parts=False)


def matching(names: Iterable[str], suffix: str) -> list[str]:
    return [name for name in names if name == suffix or name.endswith(f".{suffix}")]


def shortest_suffixes(
    chosen: set[str], names: Sequence[str], *, whole_parts: bool = True
) -> tuple[str, ...]:
    """`q_proj` rather than eighty full names: short to read, and what serving engines expect."""
    others = "\n".join(f".{name}" for name in names if name not in chosen) + "\n"
    suffixes: set[str] = set()
    for name in sorted(chosen):
        parts = name.split(".")
        endings = [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]
        if suffixes.isdisjoint(endings):
            dot = "." if whole_parts else ""
            suffixes.add(next((e for e in endings if f"{dot}{e}\n" not in others), name))
    return tuple(sorted(suffixes))


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _no_match(name: str, known: list[str]) -> str:
    nearest = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"{name!r} matches nothing in this model.{hint} It has: {', '.join(known)}."
