"""Pipeline layout strings, such as `Et*22|t*21L`: read, checked, derived and written.

E is the embedding, t a layer, m a multi-token-prediction layer, L the loss; | ends a chunk.
"""

import re
from itertools import groupby

LONGEST = 10_000
ITEM = re.compile(r"(?:\(([EtmL|]+)\)|([EtmL|]))(?:\*(\d{1,4}))?")


def parse_stages(text: str) -> tuple[str, ...]:
    text = re.sub(r"[\s,]|\\(?=\|)", "", text)
    expanded, position = "", 0
    while position < len(text):
        item = ITEM.match(text, position)
        if item is None:
            raise ValueError(
                f"cannot be read from {text[position : position + 12]!r} on; "
                "it takes E, t, m, L, |, *N and (...)*N"
            )
        expanded += (item[1] or item[2]) * int(item[3] or 1)
        position = item.end()
        if len(expanded) > LONGEST:
            raise ValueError(f"holds over {LONGEST:,} layers")
    return tuple(expanded.split("|"))


def format_stages(stages: tuple[str, ...]) -> str:
    def run(kind: str, count: int) -> str:
        return kind * count if count < 3 else f"{kind}*{count}"

    return "|".join(
        "".join(run(kind, len(list(same))) for kind, same in groupby(stage)) for stage in stages
    )


def derive_stages(layers: int, chunks: int, mtp: int) -> tuple[str, ...]:
    """As even as can be. The last chunk also computes the logits, so spare layers go to the first."""
    each, spare = divmod(layers, chunks)
    stages = ["t" * (each + (index < spare)) for index in range(chunks)]
    stages[0] = "E" + stages[0]
    stages[-1] += "m" * mtp + "L"
    return tuple(stages)


def check_stages(stages: tuple[str, ...], layers: int, pp: int, mtp: int) -> None:
    whole = "".join(stages)
    if len(stages) % pp or (pp == 1 and len(stages) > 1):
        raise ValueError(f"has {len(stages)} stages, which parallel.pp={pp} ranks cannot share out")
    if whole.count("t") != layers:
        raise ValueError(f"holds {whole.count('t')} layers (t), and the model has {layers}")
    if whole.count("m") != mtp:
        raise ValueError(f"holds {whole.count('m')} MTP layers (m), and parallel.mtp is {mtp}")
    if not re.fullmatch("Et*m*L", whole):
        raise ValueError("should run from one E through the t and any m to one L")
    if not stages[0].startswith("E") or not stages[-1].endswith("m" * mtp + "L") or not all(stages):
        raise ValueError(
            "should have E in its first stage, every m and L in its last, and no empty stage"
        )
