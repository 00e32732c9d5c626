"""A real Ray cluster of logical nodes with 3, 2 and 1 GPUs, on loopback."""

import re
import time

import pytest
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator import InputError, RunFailed, train
from orchestrator.config.schema import ParallelSection
from orchestrator.errors import WorkersLost
from orchestrator.planning.cluster_file import NodeKind
from orchestrator.planning.layout import Layout
from orchestrator.pool.failures import WorkerOutOfMemory
from orchestrator.pool.group import WorkerGroup
from orchestrator.pool.inventory import NODE_ID, Inventory, live_nodes
from orchestrator.pool.messages import Assignment, GroupShape
from orchestrator.pool.placement import make_request
from orchestrator.pool.pool import Pool
from orchestrator.pool.rendezvous import check_landing
from orchestrator.pool.stranded import remove_stranded_group
from tests.support import plain
from tests.support.cli import write_config
from tests.support.clusters import assert_nothing_left, autoscaler_requests, ray_cluster
from tests.support.processes import Command
from tests.support.runs import Run, assert_same_curves
from trainers.events import OutOfMemory, WorkerError
from trainers.job import CollectiveJob


@pytest.fixture(scope="module")
def nodes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "3")
        with ray_cluster() as nodes:
            for gpus, zone in [(3, "a"), (2, "a"), (1, "b")]:
                nodes.add(gpus, zone=zone)
            yield nodes


@pytest.fixture
def cluster(nodes):
    import ray

    return ray


def node_in(zone):
    return live_nodes({"zone": zone})[0]["NodeID"]


def assert_pairs_share_a_node(workers):
    nodes = [worker["node"] for worker in workers]
    assert nodes[::2] == nodes[1::2], "an expert group spans nodes"
    assert len(set(nodes)) == len(nodes) // 2


def test_expert_groups_land_whole_on_uneven_nodes_and_leave_nothing(cluster, make_config):
    with Pool(make_config(), model=None) as pool:
        pool.start(Layout(4, pp=2, ep=2))
        assert_pairs_share_a_node(pool.workers)
        assert pool.ready and autoscaler_requests() == [{"GPU": 1}] * 4
    assert autoscaler_requests() == []
    assert_nothing_left()


@pytest.mark.slow
def test_a_killed_megatron_run_resumes_and_is_blind_tested(
    cluster, make_config, tiny_model, train_on_gloo, data_files, tmp_path
):
    pytest.importorskip("swift")
    model = f"model.path={tiny_model('qwen3_moe', num_hidden_layers=4)}"
    job = [model, "train.steps=40", "train.patience=null", "train.eval_every=4", "train.lr=1e-3"]
    expected = train_on_gloo(make_config(*job, "name=one", "parallel.engine=megatron")).curves
    blind = [f"data.test={data_files['test']}", "blind_test.max_new_tokens=3"]
    config = make_config(*job, *blind, "parallel={engine: megatron, ep: 2}")
    folder = config.output / "run"
    with Command("train", write_config(config, tmp_path / "c.yaml"), folder=tmp_path) as command:
        command.wait_until((folder / "checkpoints" / "step-000008").exists)
        command.process.kill()
    assert_nothing_left()

    record = train(config)
    assert_nothing_left()
    assert_pairs_share_a_node(record["hardware"])
    assert_same_curves((run := Run(folder)).curves, expected)
    assert plain.delivered_val_loss(run) == pytest.approx(record["best"]["val_loss"], abs=1e-4)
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


def test_busy_nodes_are_waited_for_up_to_the_limit(cluster, make_config, capsys, monkeypatch):
    monkeypatch.setattr("orchestrator.pool.placement.FIRST_NOTICE_SECONDS", 0)
    held = cluster.util.placement_group([{"GPU": 1}], bundle_label_selector=[{"zone": "b"}])
    assert held.wait(30)
    with pytest.raises(RunFailed, match=r"Gave up waiting.*wait_minutes"):
        train(make_config("parallel={labels: {zone: b}, wait_minutes: 0.03}"))
    assert re.search("Waiting for 1 GPU, labelled zone=b; 5 GPUs are free", capsys.readouterr().out)
    cluster.util.remove_placement_group(held)
    assert_nothing_left()


def test_a_group_whose_nodes_were_taken_gives_up(cluster):
    held = cluster.util.placement_group([{"GPU": 1}], bundle_label_selector=[{"zone": "b"}])
    assert held.wait(30)
    group = WorkerGroup(GroupShape([node_in("b")], 1, {"GPU": 1}), {})
    try:
        assert group.has_ended(120)
        assert not group.has_joined() and group.overdue
    finally:
        group.release()
        cluster.util.remove_placement_group(held)
    assert_nothing_left()


def test_slow_imports_are_waited_for_and_a_rank_is_heard_while_its_peer_waits(cluster, monkeypatch):
    class Sizes:
        def __iter__(self):
            from torch.distributed import get_rank

            if get_rank() == 1:
                raise OutOfMemory("No room.")
            return iter([64])

    monkeypatch.setattr("orchestrator.pool.group.ARRIVAL_SECONDS", 0)
    group = WorkerGroup(GroupShape([node_in("a")] * 2, 1, {"GPU": 1}, hang_seconds=600), {})
    try:
        overdue = [group.overdue]
        while not group.has_joined():
            overdue.append(group.overdue)
        assert (overdue[0], overdue[-1]) == (True, False)
        with pytest.raises(WorkerOutOfMemory, match="Rank 1: No room"):
            group.run(Assignment(CollectiveJob({"all": [0, 1]}, Sizes(), 1)), print, lambda: False)
    finally:
        group.release()
    assert_nothing_left()


def test_a_node_that_is_lost_while_workers_start_frees_the_others(cluster, nodes):
    doomed = nodes.add(1, forked=False)  # Its worker is still importing when it is lost.
    older = set(cluster.util.placement_group_table())
    group = WorkerGroup(GroupShape([node_in("b"), doomed.node_id], 1, {"GPU": 1}), {})

    def placed():
        groups = cluster.util.placement_group_table()
        return any(groups[key]["state"] == "CREATED" for key in groups.keys() - older)

    try:
        while not placed():
            assert not group.has_ended(0)
            time.sleep(0.05)
        nodes.remove(doomed)
        with pytest.raises(WorkersLost):
            while not group.has_joined():
                assert not group.overdue
    finally:
        group.release()
    assert_nothing_left()


def test_a_worker_that_was_meant_for_a_lost_node_is_ended_with_its_group(cluster, nodes):
    doomed, older = nodes.add(1), set(cluster.util.placement_group_table())
    shape = GroupShape([node_in("b"), doomed.node_id], 1, {"GPU": 1})
    pinned = [{NODE_ID: node} for node in shape.nodes]
    group = cluster.util.placement_group([shape.resources] * 2, bundle_label_selector=pinned)
    assert group.wait(60)
    nodes.remove(doomed)
    while cluster.util.placement_group_table(group)["state"] != "RESCHEDULING":
        time.sleep(0.1)

    lost = PlacementGroupSchedulingStrategy(group, 1)

    @cluster.remote(num_cpus=0, num_gpus=1, scheduling_strategy=lost)
    class Unplaced:
        def answer(self):
            pass

    answer = (_kept := Unplaced.remote()).answer.remote()
    for _ in range(30):
        if not cluster.wait([answer], timeout=1)[0]:
            remove_stranded_group(shape, older)
    with pytest.raises(cluster.exceptions.ActorDiedError):
        cluster.get(answer, timeout=0)
    assert_nothing_left()


@pytest.mark.slow
def test_auto_chooses_a_layout_on_the_selected_node(cluster, make_config):
    record = train(make_config("parallel={engine: auto, labels: {zone: b}}"))
    chosen = node_in("b")
    assert (record["status"], record["config"]["parallel"]["engine"]) == ("finished", "ddp")
    assert [worker["node"] for worker in record["hardware"]] == [chosen]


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
