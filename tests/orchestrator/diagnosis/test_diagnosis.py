import json

import pytest
from torch import cuda

from orchestrator.diagnosis.doctor import features_for
from orchestrator.diagnosis.node_facts import gpus_in, rdma_ports
from orchestrator.diagnosis.problems import find_problems
from tests.support.cli import raysft, write_config
from tests.support.clusters import assert_nothing_left, ray_cluster
from trainers.distributed.transport import lack_of_rdma, transports_in


@pytest.fixture(scope="module")
def nodes():
    """Later tests add to it, so that `doctor` imports torch on few nodes."""
    with ray_cluster() as nodes:
        nodes.add(2)
        yield nodes


def test_doctor_examines_every_node(nodes, make_config, tmp_path, capsys):
    config = make_config("network=rdma")
    result = raysft(capsys, "doctor", write_config(config, tmp_path / "c.yaml"), "--json")
    found = json.loads(result.out)
    assert [node["resources"]["gpu"] for node in found["nodes"]] == [0, 2]
    assert all(n["storage_problem"] is None and "torch" in n["versions"] for n in found["nodes"])
    assert {line["scope"] for line in found["collective"]} == {"node"}
    without = [node for node in found["nodes"][1:] if not any(p["active"] for p in node["rdma"])]
    assert sum("no active RDMA port" in problem for problem in found["problems"]) == len(without)
    assert (result.status, list(config.output.iterdir())) == (bool(found["problems"]), [])
    assert all("train" in node["imports"]["features"] for node in found["nodes"])
    # These nodes' GPUs are made up, which is all that is wrong with their imports.
    failed = [[f["statement"] for f in node["imports"]["failures"]] for node in found["nodes"]]
    assert failed == [[], ["import torch; torch.cuda.init()"] * (not cuda.is_available())]
    assert found["unseen"] == []


def test_doctor_does_not_pass_a_cluster_without_a_node_to_train_on(
    nodes, make_config, tmp_path, capsys
):
    config = write_config(make_config("parallel.accelerator=H100"), tmp_path / "c.yaml")
    result = raysft(capsys, "doctor", config, "--json")
    (problem,) = json.loads(result.out)["problems"]
    assert result.status == 1 and problem.startswith("No node offers a GPU to train on, labelled")


@pytest.mark.parametrize(
    ("overrides", "resource", "needed"),
    [
        (["parallel.engine=fsdp", "model.quantize=nf4"], "GPU", ["train", "qlora"]),
        (["parallel.engine=deepspeed"], "GPU", ["train", "deepspeed"]),
        (["parallel.engine=megatron"], "GPU", ["train", "megatron"]),
        (["parallel.engine=megatron"], "CPU", ["train", "megatron-cpu"]),
    ],
)
def test_a_config_decides_what_a_node_must_import(make_config, overrides, resource, needed):
    kernels = ["flash-linear-attention", "causal-conv1d"] if resource == "GPU" else []
    assert features_for(make_config(*overrides), resource) == (needed, kernels)


def test_netbench_times_links_and_says_that_rdma_was_not_had(nodes, capsys):
    nodes.add(1)
    result = raysft(capsys, "netbench", "--network", "rdma", "--largest", "1", "--json")
    assert_nothing_left()
    found = json.loads(result.out)
    scopes = {"node": 2, "across": 2, "all": 3}
    assert {line["scope"]: line["ranks"] for line in found["collectives"]} == scopes
    assert len(found["collectives"]) == 3 * 2 * 4
    for line in found["collectives"]:
        share = (line["ranks"] - 1) / line["ranks"] * (1 + (line["collective"] == "all_reduce"))
        assert line["bus_bytes_per_second"] * line["seconds"] == pytest.approx(
            line["bytes"] * share
        )
    assert "talk over TCP sockets" in found["warnings"][0]


def test_doctor_outlives_an_import_that_crashes(nodes, make_config, tmp_path, capsys, monkeypatch):
    """It is the last on this cluster, as Ray goes on listing a removed node for a while."""
    (tmp_path / "torch.py").write_text(
        "import os\nprint('no symbol', os.environ['KEY'], flush=True)\nos.kill(os.getpid(), 11)"
    )
    monkeypatch.setattr("orchestrator.diagnosis.worker_imports.KERNELS", [])
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
        broken = nodes.add(1, forked=False, image="broken")
    config = make_config("parallel.labels={image: broken}", "env={KEY: a-planted-secret}")
    try:
        result = raysft(capsys, "doctor", write_config(config, tmp_path / "c.yaml"))
    finally:
        nodes.remove(broken)
    said = " ".join((result.out + result.err).split())
    assert "fails: it ended the process (Segmentation fault), after writing: no symbol" in said
    assert result.status == 1 and "a-planted-secret" not in said and "No problem" not in said


@pytest.mark.parametrize(
    ("channel", "transport", "is_rdma"),
    [
        ("0[0] -> 8[0] [send] via NET/Socket/0", "Socket", False),
        ("0[0] -> 8[0] [send] via NET/IB/3", "IB", True),
        ("8[0] -> 0[0] [receive] via NET/IBext_v8/0(1)/GDRDMA/Shared", "GDRDMA", True),
        ("0[0] -> 8[0] [send] via NET/AWS Libfabric/0", "EFA", True),
        ("0[0] -> 1[1] via P2P/CUMEM/read", "P2P", False),
    ],
)
def test_the_transport_is_read_from_nccls_channels(channel, transport, is_rdma):
    log = f"n:1:2 [0] NCCL INFO NET/IB : No device found.\nn:1:2 [0] NCCL INFO Channel 00/0 : {channel}\n"
    assert transports_in(log) == [transport]
    assert (lack_of_rdma([transport]) is None) == is_rdma


def test_what_differs_between_nodes_is_named(tmp_path):
    port = tmp_path / "mlx5_0/ports/1"
    port.mkdir(parents=True)
    (port / "state").write_text("4: ACTIVE\n")

    def node(address, torch, driver, **changes):
        return {
            "address": address,
            "resources": {"gpu": 1},
            "gpus": gpus_in(f"NVIDIA H100 80GB HBM3, 81559, {driver}\n"),
            "versions": {"torch": torch},
            "shared_memory_gib": 16,
            "disk_free_gib": 100,
            "storage_problem": None,
            "imports": {"failures": []},
            "rdma": rdma_ports(tmp_path),
        } | changes

    head = node("head", "2.13.0+cpu", "", gpus=[], resources={"gpu": 0}, rdma=[])
    good = [head, node("a", "2.13.0+cu130", "580.1")]
    assert find_problems(good, wants_rdma=True) == []
    assert find_problems(
        [*good, node("b", "2.14.1", "570.2", shared_memory_gib=0.06)], wants_rdma=True
    ) == [
        "b has 0.06 GiB in /dev/shm, too little for NCCL. Give its container more.",
        "torch differs between nodes: 2.13.0 on head, a; 2.14.1 on b.",
        "The GPU driver differs between nodes: 580.1 on a; 570.2 on b.",
    ]
