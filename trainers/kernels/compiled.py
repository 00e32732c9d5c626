"""Makes one GPU kernel of a small function with `torch.compile`. The function is its own reference.

Whole layers are not compiled: that takes minutes, and the engines' hooks would break them up.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch._dynamo import maybe_mark_dynamic

# Less does not repay the second or two of compiling, and would tune the kernel for the wrong size.
LEAST_ROWS, LEAST_ELEMENTS = 128, 2**18
CHECKED_ROWS = 64
# A pool of compilers would start a process for each core, in every worker.
OPTIONS: dict[str, Any] = {"compile_threads": 1}

failures: list[str] = []
"""What to tell the user. Whoever tells it empties this."""


class Compiled:
    """For a function that autograd does not see, and that changes none of its inputs.

    Its positional arguments and its results have a row for each token, or are None. A row of the
    results depends on that row of the arguments, and on the keywords.
    """

    _kernels: ClassVar[dict[object, Callable[..., tuple[Any, ...]]]] = {}
    _agrees: ClassVar[dict[object, bool]] = {}

    def __init__(self, plain: Callable[..., tuple[Any, ...]]) -> None:
        self.plain = plain

    def __call__(self, *rows: torch.Tensor | None, **whole: Any) -> tuple[Any, ...]:
        with torch.no_grad():
            if not is_worth_compiling([*rows, *whole.values()]):
                return self.plain(*rows, **whole)
            return self.fused(*rows, **whole)

    def fused(self, *rows: torch.Tensor | None, **whole: Any) -> tuple[Any, ...]:
        kind = self, *map(_kind, (*rows, *whole.values()))
        if kind in self._agrees:
            return (self._run if self._agrees[kind] else self.plain)(*rows, **whole)
        expected = self.plain(*map(_last_rows, rows), **whole)
        if not all(tensor.isfinite().all() for tensor in expected if tensor is not None):
            return self.plain(*rows, **whole)  # An overflow in float16 shows nothing.
        try:
            found = self._run(*rows, **whole)
            fault = _difference(found, expected, [*rows, *whole.values()])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A missing C compiler, an old card: each fails in its own way.
            fault = " ".join(str(getattr(error, "inner_exception", error)).split())[:300]
        self._agrees[kind] = fault is None
        if fault is None:
            return found
        failures.append(
            f"A fused kernel is left out, which is slower and takes more memory: {fault}"
        )
        return self.plain(*rows, **whole)

    def _run(self, *rows: torch.Tensor | None, **whole: Any) -> tuple[Any, ...]:
        if self not in self._kernels:
            self._kernels[self] = torch.compile(self.plain, dynamic=False, options=OPTIONS)
        return self._kernels[self](
            *map(_of_any_length, rows), **{name: _of_any_length(v) for name, v in whole.items()}
        )


def is_worth_compiling(arguments: list[Any]) -> bool:
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    return (
        not tensors[0].is_cpu
        and len(tensors[0]) >= LEAST_ROWS
        and max(tensor.numel() for tensor in tensors) >= LEAST_ELEMENTS
    )


def _is_by_token(value: Any) -> bool:
    """A vector of floats is a weight."""
    return isinstance(value, torch.Tensor) and (value.ndim > 1 or not value.is_floating_point())


def _of_any_length(value: Any) -> Any:
    """One kernel then serves every micro-batch, while the widths stay constants."""
    if not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach()
    if _is_by_token(tensor):
        maybe_mark_dynamic(tensor, 0)
    return tensor


def _kind(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.dtype, value.shape[_is_by_token(value) :]


def _last_rows(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor[-CHECKED_ROWS:]


def _difference(found: tuple[Any, ...], expected: tuple[Any, ...], given: list[Any]) -> str | None:
    """The kernel rounds once where the plain function rounds at each operation."""
    floats = [t.dtype for t in given if isinstance(t, torch.Tensor) and t.is_floating_point()]
    tolerance = max(1e-5, *(2 * torch.finfo(dtype).eps for dtype in floats))
    for ours, theirs in zip(found, expected, strict=True):
        if theirs is not None:
            ours, theirs = ours[-CHECKED_ROWS:].double(), theirs.double()
            if not (ours - theirs).norm() <= tolerance * theirs.norm():
                return "its values are not those of the plain code"
    return None
