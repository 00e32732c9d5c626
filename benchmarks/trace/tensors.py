"""Fake tensors: plain CPU tensors that take no memory, and operations that skip their arithmetic.

Every large tensor points into one sparse file of zeros, which nothing writes. So autograd, autocast,
FSDP2 and DeepSpeed treat it as any other, and it reads as zeros. Indices, masks and scalars are real
and are computed, as control flow depends on them. torch's own FakeTensorMode has no values at all,
and takes many times as long for each operation.
"""

import mmap
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.trace.ledger import Ledger

aten = torch.ops.aten
ADDRESS_SPACE, DISTINCT_ADDRESSES, ALIGNMENT = 2**40, 2**20, 64
INDEX_TYPES = (torch.int64, torch.int32, torch.bool)
# The most elements of a real tensor. Bytes hold the state of random generators.
MOST_INDICES, MOST_BYTES, MOST_FLOATS = 2**22, 2**13, 64
UNINITIALIZED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
# They touch no element, though their schemas do not say so.
FREE = (aten._unsafe_view, aten.set_, aten._local_scalar_dense, aten.record_stream, aten.is_pinned)


@dataclass(frozen=True, slots=True)
class Blank:
    """What is known of an output before it is made."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    elements: int


@dataclass(frozen=True, slots=True)
class Alias:
    """An output that is one of the inputs, or a view of one."""

    place: int
    view: tuple[torch.Size, tuple[int, ...], int] | None


@dataclass(frozen=True, slots=True)
class Recipe:
    computed: bool
    outputs: Any = None
    """With a `Blank` or an `Alias` for each tensor."""


class FakeTensors(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ledger = Ledger()
        self.stand_ins: dict[Any, Callable[..., Any]] = {}
        """By operation or namespace. Each is called with the operation and its arguments."""
        self.workspaces: dict[Any, Callable[..., int]] = {}
        """By operation: the bytes that its GPU kernel takes beside its outputs."""
        self.observer: Callable[[Any, Any, Any], None] = lambda *_: None
        """Is shown each operation that a GPU would launch or wait for: its inputs and its outputs."""
        with tempfile.TemporaryFile() as file:
            file.truncate(ADDRESS_SPACE)
            self._zeros = mmap.mmap(file.fileno(), ADDRESS_SPACE)
        self._start = torch.frombuffer(self._zeros, dtype=torch.uint8, count=1).data_ptr()
        self._made = count()
        self._recipes: dict[tuple, Recipe] = {}

    def is_fake(self, tensor: torch.Tensor) -> bool:
        return 0 <= tensor.untyped_storage().data_ptr() - self._start < ADDRESS_SPACE

    def install(self) -> None:
        """For the rest of the process's life."""
        resize, ledger = torch.UntypedStorage.resize_, self.ledger

        def counted_resize(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
            ledger.resize(storage, size)
            return resize(storage, size) if storage.resizable() else storage

        # FSDP2 frees and refills its gathered weights so, which no dispatch mode sees.
        torch.UntypedStorage.resize_ = counted_resize
        torch.UntypedStorage.size = lambda storage: ledger.size_of(storage)
        self.__enter__()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled, and the guard would double the cost of a view.

    def __torch_dispatch__(
        self, func: Any, types: tuple, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # A DTensor works out its shapes on torch's own fake tensors, then comes back as its local part.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        if _is_free(func):
            if func.overloadpacket is aten._local_scalar_dense:
                self.observer(func, args, ())
            return func(*args, **kwargs)
        stand_in = self.stand_ins.get(func) or self.stand_ins.get(func.namespace)
        return (stand_in or self.run)(func, *args, **kwargs)

    def run(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs: list[torch.Tensor] = []
        key = (func, self._describe(args, inputs), *kwargs, self._describe(kwargs.values(), inputs))
        if (recipe := self._recipes.get(key)) is None:
            recipe = self._recipes[key] = self._recipe(func, args, kwargs, inputs)
        if recipe.computed:
            outputs = func(*args, **kwargs)
            for output in [outputs] if isinstance(outputs, torch.Tensor) else _tensors(outputs):
                if not output.is_meta:
                    self.ledger.add(output, func)
        else:
            outputs = self._make(recipe.outputs, func, inputs)
        if workspace := self.workspaces.get(func):
            self.ledger.borrow(workspace(*args, **kwargs), func)
        if func.overloadpacket not in UNINITIALIZED:
            self.observer(func, (args, kwargs), outputs)
        return outputs

    def as_one_kernel(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only its outputs are made."""
        on_meta = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        observer, self.observer = self.observer, lambda *_: None
        shapes = function(*on_meta[0], **on_meta[1])
        self.observer = observer
        outputs = tree_map_only(torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype), shapes)
        observer(function.__name__, (args, kwargs), outputs)
        return outputs

    def _describe(self, values: Any, inputs: list[torch.Tensor]) -> tuple:
        """All that the outputs' shapes can depend on. It also lists the tensors."""
        described = []
        for value in values:
            if isinstance(value, torch.Tensor):
                inputs.append(value)
                fake = None if value.is_meta else self.is_fake(value)
                described.append((value.shape, value.stride(), value.dtype, fake))
            elif isinstance(value, list | tuple):
                described.append(self._describe(value, inputs))
            else:
                described.append((type(value), value))
        return tuple(described)

    def _recipe(self, func: Any, args: tuple, kwargs: dict, inputs: list[torch.Tensor]) -> Recipe:
        device = kwargs.get("device") or (inputs[0].device if inputs else None)
        if (device and device.type == "meta") or _needs_values(func, inputs):
            return Recipe(computed=True)
        twins = {id(tensor): _on_meta(tensor) for tensor in inputs}
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda t: twins[id(t)], (args, kwargs))
        if any(argument.name == "device" for argument in func._schema.arguments):
            meta_kwargs |= {"device": torch.device("meta")}
        changed = _changed(func, args, kwargs)
        # The fused optimizers return nothing, and have nothing to work out.
        results = func(*meta_args, **meta_kwargs) if func._schema.returns else None

        def blank(result: torch.Tensor) -> Blank | Alias:
            for place, twin in enumerate(twins[id(tensor)] for tensor in inputs):
                if twin.untyped_storage() is result.untyped_storage():
                    view = (result.shape, result.stride(), result.storage_offset())
                    return Alias(place, None if twin is result else view)
            elements = result.untyped_storage().nbytes() // result.itemsize
            return Blank(result.shape, result.stride(), result.dtype, elements)

        written = changed or _tensors(results)
        all_real = not any(map(self.is_fake, inputs))
        # Tokens are counted for each expert through floats, and routing needs the counts.
        counting = func is aten.histc.default or (
            func is aten._to_copy.default and inputs[0].dtype in INDEX_TYPES
        )
        computed = (
            func.overloadpacket not in UNINITIALIZED
            and not any(map(self.is_fake, changed))
            and all(tensor.numel() <= MOST_INDICES for tensor in inputs)
            and all(_is_small(t.dtype, t.numel()) or (counting and all_real) for t in written)
            and (all_real or all(tensor.dtype in INDEX_TYPES for tensor in written))
        )
        return Recipe(computed, tree_map_only(torch.Tensor, blank, results))

    def _make(self, wanted: Any, func: Any, inputs: list[torch.Tensor]) -> Any:
        if isinstance(wanted, list | tuple):
            return type(wanted)(self._make(item, func, inputs) for item in wanted)
        if isinstance(wanted, Alias):
            base = inputs[wanted.place]
            if wanted.view is None:
                return base
            shape, stride, offset = wanted.view
            return base.as_strided(shape, stride, base.storage_offset() + offset)
        if not isinstance(wanted, Blank):
            return wanted
        if _is_small(wanted.dtype, wanted.elements):
            flat = torch.zeros(wanted.elements, dtype=wanted.dtype, device="cpu")
        else:
            # transformers and DeepSpeed tell tensors apart by their addresses.
            offset = next(self._made) % DISTINCT_ADDRESSES * ALIGNMENT
            flat = torch.frombuffer(
                self._zeros, dtype=wanted.dtype, count=wanted.elements, offset=offset
            )
        tensor = flat.as_strided_(wanted.shape, wanted.stride)
        self.ledger.add(tensor, func)
        return tensor


@cache
def _is_free(func: Any) -> bool:
    return (
        func.is_view
        or func.overloadpacket in FREE
        or torch.Tag.inplace_view in func.tags
        or func.namespace == "profiler"
        or func.name() == "_c10d_functional::wait_tensor"
    )


def _is_small(dtype: torch.dtype, elements: int) -> bool:
    if dtype in INDEX_TYPES:
        return elements <= MOST_INDICES
    return elements <= (MOST_BYTES if dtype == torch.uint8 else MOST_FLOATS)


def _needs_values(func: Any, inputs: list[torch.Tensor]) -> bool:
    if func is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in inputs[1:])
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags))


def _changed(func: Any, args: tuple, kwargs: dict) -> list[torch.Tensor]:
    """The arguments that it writes into."""
    schema = func._schema.arguments
    given = {**dict(zip((argument.name for argument in schema), args, strict=False)), **kwargs}
    return _tensors([given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write])


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
