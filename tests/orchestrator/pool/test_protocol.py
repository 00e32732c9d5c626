"""The pool that most tests run on takes the calls that Ray's takes."""

from inspect import isfunction, signature

import pytest

from orchestrator.planning.layout import Layout
from orchestrator.pool.protocol import NewPool, WorkerPool
from orchestrator.runs.parts import Worker
from tests.support.gloo import GlooPool

METHODS = [
    name
    for name, member in vars(WorkerPool).items()
    if isfunction(member) and member.__module__ == WorkerPool.__module__
]


def parameters(function):
    return [(p.name, p.kind, p.default) for p in signature(function).parameters.values()]


@pytest.mark.parametrize("name", METHODS)
def test_each_method_has_the_protocols_parameters(name):
    assert parameters(getattr(GlooPool, name)) == parameters(getattr(WorkerPool, name))


def test_it_is_made_as_workflows_make_one_and_has_the_protocols_attributes():
    _, config, model, *keywords = signature(NewPool.__call__).parameters
    pool = GlooPool(config, model, **dict.fromkeys(keywords))
    pool.start(Layout(2))
    properties = [name for name, member in vars(WorkerPool).items() if isinstance(member, property)]
    assert all(hasattr(pool, name) for name in (*WorkerPool.__annotations__, *properties))
    assert [Worker.model_validate(worker).rank for worker in pool.workers] == [0, 1]
