"""A process group with one real member, which takes every other rank to hold what it holds."""

import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from benchmarks.trace.tensors import FakeTensors
from trainers.distributed.ranks import Ranks
from trainers.engines.pipeline_stage import Link
from trainers.modeling.partial_model import Absent


def join(fake: FakeTensors, rank: int, workers: int, per_node: int) -> Ranks:
    ranks = Ranks(rank, workers, min(workers, per_node), torch.device("cpu"))
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank % per_node),
        WORLD_SIZE=str(workers),
        LOCAL_WORLD_SIZE=str(ranks.local_size),
    )
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=workers)
    _echo_along_pipelines()
    # Megatron asks for gloo groups beside its own.
    new_group = dist.new_group
    dist.new_group = lambda *args, backend=None, **kwargs: new_group(*args, **kwargs)
    dist.all_gather_object = _gather_alike
    Ranks.wait_for_all = lambda _ranks: None
    fake.stand_ins[torch.ops.c10d.allreduce_.default] = _all_reduce
    fake.stand_ins["c10d"] = partial(_collective, fake, dist.barrier(async_op=True).boxed())
    return ranks


def _collective(fake: FakeTensors, done: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """torch's fake group copies this rank's values to the others' places, if there are values."""
    if not any(isinstance(t, torch.Tensor) and fake.is_fake(t) for t in tree_leaves(args)):
        return func(*args, **kwargs)
    return (args[0], done) if len(func._schema.returns) == 2 else done


def _all_reduce(_func: Any, tensors: list[torch.Tensor], *_: Any, **__: Any) -> Any:
    """DDP reads the result from the work's future, which torch's fake group leaves empty."""
    future = torch.futures.Future()
    future.set_result(tensors)
    return tensors, torch._C._distributed_c10d._create_work_from_future(future).boxed()


def _gather_alike(values: list[Any], value: Any, *_: Any, **__: Any) -> None:
    values[:] = [value] * len(values)


def _echo_along_pipelines() -> None:
    """In a blind test, the rank before hands on states of the shape that the first layer was given."""
    call, given = Absent.__call__, {}

    def noting_states(layer: Absent, *args: Any, **kwargs: Any) -> Any:
        states = args[0] if args else kwargs["hidden_states"]
        given.update(size=states.shape, dtype=states.dtype)
        return call(layer, *args, **kwargs)

    Absent.__call__ = noting_states
    Link.send = lambda _link, _output: None
    Link.receive = lambda _link: torch.empty(**given)
