"""A real Ray cluster of logical nodes with 3, 2 and 1 GPUs, on loopback."""

import re

import pytest

from orchestrator import InputError, RunFailed, train
from orchestrator.config.schema import ParallelSection
from orchestrator.planning.cluster_file import NodeKind
from orchestrator.planning.layout import Layout
from orchestrator.pool.group import WorkerGroup
from orchestrator.pool.inventory import Inventory
from orchestrator.pool.messages import GroupShape
from orchestrator.pool.placement import make_request
from orchestrator.pool.rendezvous import check_landing
from tests.support import plain
from tests.support.cli import write_config
from tests.support.clusters import assert_nothing_left, ray_cluster
from tests.support.processes import Command
from tests.support.runs import Run, assert_same_curves
from trainers.events import WorkerError


@pytest.fixture(scope="module")
def cluster():
    import ray

    with ray_cluster() as nodes:
        for gpus, zone in [(3, "a"), (2, "a"), (1, "b")]:
            nodes.add(gpus, zone=zone)
        yield ray


@pytest.fixture
def megatron(make_config, tiny_model):
    pytest.importorskip("swift")
    model = tiny_model("qwen3_moe", num_hidden_layers=4)
    return lambda layout, *more: make_config(
        f"model.path={model}", f"parallel={{engine: megatron, {layout}}}", *more
    )


@pytest.fixture
def one_rank(megatron, train_on_gloo, monkeypatch):
    def curves(*overrides):
        run = train_on_gloo(megatron("workers: 1", "name=one", *overrides))
        monkeypatch.undo()  # From here on, the real pool.
        return run.curves

    return curves


def assert_placed_and_right(run, expected):
    nodes = [seat["node"] for seat in run.record["hardware"]]
    assert nodes[::2] == nodes[1::2], "an expert group spans nodes"
    assert len(set(nodes)) == len(nodes) // 2
    assert_nothing_left()
    assert_same_curves(run.curves, expected)
    assert set(run.curve("val_samples")) == {7}
    assert plain.delivered_val_loss(run) == pytest.approx(run.record["best"]["val_loss"], abs=1e-4)


def test_megatron_layouts_on_uneven_nodes(cluster, megatron, one_rank):
    expected = one_rank()
    for name, layout in {"pp": "pp: 2, ep: 2, layout: Et*3|tL", "tp": "tp: 2, ep: 2"}.items():
        train(config := megatron(layout, f"name={name}"))
        assert_placed_and_right(Run(config.output / name), expected)


def test_a_killed_megatron_run_resumes_and_is_blind_tested(
    cluster, megatron, one_rank, data_files, tmp_path
):
    steps = ["train.steps=40", "train.patience=null", "train.eval_every=4", "train.lr=1e-3"]
    expected = one_rank(*steps)
    config = megatron(
        "ep: 2", *steps, f"data.test={data_files['test']}", "blind_test.max_new_tokens=3"
    )
    folder = config.output / "run"
    with Command("train", write_config(config, tmp_path / "c.yaml"), folder=tmp_path) as command:
        command.wait_until((folder / "checkpoints" / "step-000008").exists)
        command.process.kill()
    assert_nothing_left()

    record = train(config)
    assert_placed_and_right(run := Run(folder), expected)
    assert [attempt["status"] for attempt in record["attempts"]] == ["killed", "finished"]
    assert 8 <= record["attempts"][1]["from_step"] < 40
    assert (record["blind_test"]["engine"], record["blind_test"]["workers"]) == ("ddp", 2)
    assert len(run.predictions) == 5
    assert (
        min(record["performance"][key] for key in ("predicted_memory_gib", "peak_memory_gib")) > 0
    )


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        ("workers: 7", "can never supply 7 GPUs"),
        ("workers: 2, labels: {zone: b}", "give 1 at most"),
        ("labels: {zone: c}", "The nodes have zone=a, zone=b"),
        ("accelerator: H100", "no node for 1 GPU, labelled ray.io/accelerator-type=H100"),
        ("engine: megatron, ep: 2, workers: 6", "in groups of 2 on one node.*give 4 at most"),
    ],
)
def test_a_shape_that_can_never_be_supplied_fails_at_once(cluster, make_config, parallel, message):
    with pytest.raises(InputError, match=message):
        train(make_config(f"parallel={{{parallel}}}", "train.global_batch=6", kind="qwen3_moe"))


def test_busy_nodes_are_waited_for_up_to_the_limit(cluster, make_config, capsys):
    held = cluster.util.placement_group([{"GPU": 1}], bundle_label_selector=[{"zone": "b"}])
    assert held.wait(30)
    with pytest.raises(RunFailed, match=r"Gave up waiting.*wait_minutes"):
        train(make_config("parallel={labels: {zone: b}, wait_minutes: 0.12}"))
    assert re.search("Waiting for 1 GPU, labelled zone=b; 5 GPUs are free", capsys.readouterr().out)
    cluster.util.remove_placement_group(held)
    assert_nothing_left()


def test_a_group_is_overdue_without_its_nodes_but_not_for_slow_imports(cluster, monkeypatch):
    monkeypatch.setattr("orchestrator.pool.group.ARRIVAL_SECONDS", 0)
    held = cluster.util.placement_group([{"GPU": 1}], bundle_label_selector=[{"zone": "b"}])
    assert held.wait(30)
    nodes = list(cluster.util.placement_group_table(held)["bundles_to_node_id"].values())
    group = WorkerGroup(GroupShape(nodes, 1, {"GPU": 1}, hang_seconds=600), {})
    try:
        assert not group.is_seated() and group.overdue
        cluster.util.remove_placement_group(held)
        while not group.is_seated():
            overdue_while_importing = group.overdue
        assert not overdue_while_importing
    finally:
        group.release()
        group.wait_for_end()
    assert_nothing_left()


@pytest.mark.slow
def test_auto_chooses_a_layout_on_the_selected_node(cluster, make_config):
    record = train(make_config("parallel={engine: auto, labels: {zone: b}}"))
    chosen = next(node["NodeID"] for node in cluster.nodes() if node["Labels"].get("zone") == "b")
    assert (record["status"], record["config"]["parallel"]["engine"]) == ("finished", "ddp")
    assert [seat["node"] for seat in record["hardware"]] == [chosen]


def test_nodes_that_the_autoscaler_may_add_count():
    head, addable = [NodeKind({"CPU": 4}, 1)], [NodeKind({"GPU": 8, "CPU": 96}, 2)]
    request = make_request(Layout(16, pp=2, ep=8), ParallelSection(), Inventory(head, addable))
    assert (request.resource, request.block) == ("GPU", 8)
    assert (
        make_request(Layout(16, tp=2, ep=16), ParallelSection(), Inventory(head, addable)).block
        == 2
    )
    with pytest.raises(InputError, match="give 16 at most"):
        make_request(Layout(24, ep=8), ParallelSection(), Inventory(head, addable))


def test_a_pool_of_unknown_nodes_is_asked_for_gpus():
    at_zero = Inventory([NodeKind({"memory": 8}, 1)], [], unknown_growth=True)
    assert (
        make_request(Layout(16, pp=2, ep=8), ParallelSection(), at_zero).describe()
        == "16 GPUs, in groups of 8 on one node"
    )


@pytest.mark.parametrize("landed", ["aaab", "abab", "aacc"])
def test_workers_refuse_a_landing_that_splits_a_group(landed):
    shape = GroupShape(list("aabb"), 2, {})
    check_landing(list("bbaa"), shape)
    with pytest.raises(WorkerError, match="did not land as planned"):
        check_landing(list(landed), shape)
