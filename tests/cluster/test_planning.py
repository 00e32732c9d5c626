"""What `raysft plan --cluster` makes of each file."""

from pathlib import Path

import pytest
import yaml

from orchestrator import InputError
from orchestrator.planning.cluster_file import hardware_of, read_cluster_file
from orchestrator.planning.hardware import Hardware

CLUSTER = Path(__file__).parents[2] / "cluster"


@pytest.mark.parametrize(
    ("name", "hardware"),
    [
        ("aws.yaml", Hardware(44.4, 4, 16)),
        ("gcp.yaml", Hardware(22, 4, 16)),
        ("on-premises.yaml", Hardware(79.2, 8, 16)),
        ("kuberay/raycluster.yaml", Hardware(79.2, 8, 32)),
        ("kuberay/raycluster-rdma.yaml", Hardware(79.2, 8, 16)),
        ("kuberay/rayjob.yaml", Hardware(79.2, 8, 16)),
        ("local/cluster.yaml", None),
    ],
)
def test_our_files(name, hardware):
    assert hardware_of(read_cluster_file(CLUSTER / name)) == hardware


@pytest.mark.parametrize(
    ("name", "old", "new", "most"),
    [
        ("aws.yaml", "\nmax_workers: 4", "\nmax_workers: 1", 4),
        ("on-premises.yaml", "--num-gpus=0", "--num-gpus 2", 18),
        ("kuberay/raycluster.yaml", "rayStartParams: {}", 'resources: {GPU: "2"}', 8),
        ("kuberay/rayjob.yaml", "\n---\n", "\n--- # the job\n", 16),
    ],
)
def test_edited_files(tmp_path, name, old, new, most):
    text = (CLUSTER / name).read_text()
    assert old in text
    (file := tmp_path / "cluster.yaml").write_text(text.replace(old, new), newline="\r\n")
    assert hardware_of(read_cluster_file(file)).most_workers == most


def test_a_mistake_is_placed_by_its_line_in_the_whole_file(tmp_path):
    (file := tmp_path / "cluster.yaml").write_text("kind: Secret\n---\nkind: a\nkind: b\n")
    with pytest.raises(InputError, match=r"cluster\.yaml:4: kind is already set on line 3"):
        read_cluster_file(file)
    with pytest.raises(InputError, match="nor a RayCluster"):
        read_cluster_file(CLUSTER / "kuberay" / "queue.yaml")


def test_the_node_types_that_kuberays_head_is_given_are_its_groups(tmp_path):
    source = CLUSTER / "kuberay" / "raycluster.yaml"
    ((name, text),) = next(yaml.safe_load_all(source.read_text()))["data"].items()
    (file := tmp_path / name).write_text(text)
    assert hardware_of(read_cluster_file(file)) == hardware_of(read_cluster_file(source))
