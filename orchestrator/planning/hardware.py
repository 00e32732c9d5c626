"""The machines that a plan is made for."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

GIB, FLOAT32 = 2**30, 4
# The driver's context and NCCL's buffers, and the share that the allocator loses to fragments.
RESERVED_BYTES, USABLE_SHARE = 1 * GIB, 0.97
# A CPU's memory also serves Ray, the page cache and everything else on the machine.
USABLE_HOST_SHARE = 0.6
ESTIMATE_ERROR = 0.1
# In GiB, by the names that Ray and the clouds give. The plain A100 and V100 come in two sizes.
CARD_MEMORY = {
    "T4": 15, "L4": 22, "A10G": 22, "A10": 22, "L20": 44.4, "L40": 44.4, "L40S": 44.4,
    "A100-40G": 39.4, "A100-40GB": 39.4, "A100-80G": 79.2, "A100-80GB": 79.2, "H100": 79.2,
    "H800": 79.2, "H20": 95, "H200": 139.8, "B200": 178, "MI300X": 192,
}  # fmt: skip


@dataclass(frozen=True)
class Hardware:
    memory_gib: float | None = None
    """Of one GPU; on CPU, a worker's share of its machine."""
    per_node: int = 8
    most_workers: int | None = None
    on_gpu: bool = True

    @property
    def usable_bytes(self) -> float | None:
        if self.memory_gib is None:
            return None
        if not self.on_gpu:
            return self.memory_gib * GIB * USABLE_HOST_SHARE
        return self.memory_gib * GIB * USABLE_SHARE - RESERVED_BYTES

    def itemsize(self, dtype: str) -> int:
        """Of a number in `model.dtype`."""
        return FLOAT32 if dtype == "float32" or (dtype == "auto" and not self.on_gpu) else 2


class Footprint(ABC):
    """A plan's peak on its fullest rank, held against the hardware."""

    hardware: Hardware

    @property
    @abstractmethod
    def peak_bytes(self) -> float: ...

    @property
    def fullness(self) -> float | None:
        usable = self.hardware.usable_bytes
        return None if usable is None else self.peak_bytes / max(usable, 1)

    @property
    def fits(self) -> bool | None:
        return None if self.fullness is None else self.fullness <= 1

    @property
    def surely_too_large(self) -> bool:
        """By more than the estimate's error. A CPU's memory is shared, so there nothing is sure."""
        return self.hardware.on_gpu and (self.fullness or 0) > 1 + ESTIMATE_ERROR


def in_gib(size: float) -> float:
    """As the record holds it."""
    return round(size / GIB, 4)


def card_memory(text: str) -> float | None:
    """Of the first card that `text` names."""
    names = "|".join(sorted(CARD_MEMORY, key=len, reverse=True))
    found = re.search(rf"(?<![A-Z0-9])({names})(?![A-Z0-9])", text.upper())
    return CARD_MEMORY[found[1]] if found else None
