"""What guards a compiled kernel. The tracer is torch's own; tests/gpu has its code generator too."""

from functools import partial

import pytest
import torch

from tests.support.runs import assert_same_curves
from tests.trainers.modeling.test_fused_layers import check_against_stock, model_of
from trainers.kernels import compiled
from trainers.kernels.log_probs import LogitShaping, head_log_probs
from trainers.kernels.permutation import Permutation


def compile_with(patch, backend):
    def compile_whole(function, dynamic, options, real=torch.compile):
        return real(function, dynamic=dynamic, backend=backend, fullgraph=True)

    torch.compiler.reset()
    patch.setattr(torch, "compile", compile_whole)
    patch.setattr(compiled, "is_worth_compiling", lambda given: len(given[0]) > 16)
    patch.setattr(compiled, "failures", [])
    patch.setattr(compiled.Compiled, "_kernels", {})
    patch.setattr(compiled.Compiled, "_agrees", {})


def test_each_kernel_is_one_graph_for_every_length(monkeypatch):
    graphs = []
    compile_with(monkeypatch, lambda graph, _inputs: (graphs.append(graph), graph)[1])

    def use_all(length):
        check_against_stock(model_of("qwen3"), 0.0, torch.arange(3, 3 + length)[None])
        states, head = torch.randn(length, 8, requires_grad=True), torch.randn(13, 8)
        order = Permutation(torch.randint(4, (length, 2)))
        states = order.combine(order.spread(states), torch.rand(length, 2), torch.float32)
        targets, shaping = torch.randint(13, (length,)), LogitShaping(2.0, 1.5)
        scores = head_log_probs(states, head, None, targets, shaping, torch.float32, summed=True)
        scores[0].sum().backward()
        return len(graphs)

    assert use_all(37) == use_all(53) > 10
    assert compiled.failures == []


def off_by_a_little(graph, _inputs):
    return lambda *given: [1.001 * t if t.is_floating_point() else t for t in graph(*given)]


def without_a_compiler(_graph, _inputs):
    raise RuntimeError("Failed to find C compiler.")


def compile_in_worker(backend, rank, _worker, ranks):
    if ranks.rank == rank:
        compile_with(pytest.MonkeyPatch(), backend)


@pytest.mark.parametrize(
    ("backend", "cause"), [(off_by_a_little, "its values"), (without_a_compiler, "C compiler")]
)
def test_a_kernel_that_is_wrong_or_fails_on_any_rank_is_left_out_and_named(
    make_config, train_on_gloo, backend, cause
):
    from tests.support.gloo import end_groups, run_on

    expected = train_on_gloo(make_config("parallel.workers=2", "name=plain"))
    run_on(2, partial(compile_in_worker, backend, 1))
    try:
        run = train_on_gloo(make_config("parallel.workers=2"))
    finally:
        end_groups()
    assert_same_curves(run.curves, expected.curves, 1e-6)
    assert [cause in warning for warning in run.record["warnings"] if "fused" in warning] == [True]
