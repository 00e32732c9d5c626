"""The hub's real client, against a mock hub that fails."""

import hashlib
import json
import time
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.support.faulty import Answer, faulty_server
from trainers.events import WorkerError
from trainers.faults import is_machine_fault
from trainers.job import ModelSpec
from trainers.storage import model_files, outages
from trainers.storage.outages import StoreDown

NAME, COMMIT = "maker/model", "c" * 40
SHARDS = {f"model-{n}.safetensors": bytes([n]) * 5000 for n in range(3)}
INDEX = json.dumps({"weight_map": {name: name for name in SHARDS}}).encode()
FILES = {"config.json": b"{}", model_files.INDEX_FILE: INDEX, **SHARDS}


def answer_as_hub(request):
    digests = {name: hashlib.sha1(content).hexdigest() for name, content in FILES.items()}
    if "/tree/" in request.path:
        tree = [
            {"type": "file", "path": n, "size": len(FILES[n]), "oid": digests[n]} for n in FILES
        ]
        return Answer(200, {}, json.dumps(tree).encode())
    if request.path.startswith("/api/"):
        return Answer(200, {}, json.dumps({"id": NAME, "sha": COMMIT}).encode())
    name = request.path.rpartition("/")[2]
    return Answer(200, {"X-Repo-Commit": COMMIT, "ETag": f'"{digests[name]}"'}, FILES[name])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with faulty_server(answer_as_hub) as server:
        url = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(outages, "FIRST_PAUSE", 0.01)
        yield server


@pytest.fixture
def spec(tmp_path):
    return ModelSpec(tmp_path / "on-the-head", NAME, COMMIT)


def is_shard(request):
    return request.method == "GET" and request.path.endswith(".safetensors")


def assert_whole(folder):
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == FILES


@pytest.mark.parametrize("when", [is_shard, lambda request: "/tree/" in request.path])
def test_a_workers_download_outlives_an_outage_and_repeats_no_finished_file(hub, spec, when):
    met = hub.fail(Answer(503), when, times=2)
    assert_whole(model_files.folder_with_weights(spec))
    assert sum(map(is_shard, hub.requests)) == len(SHARDS) + sum(map(is_shard, met)) and met


def test_one_failure_does_not_stop_the_drivers_first_look(hub):
    hub.fail(Answer(503), times=1)
    assert model_files.download(NAME, None, weights=False).name == COMMIT


def test_a_late_failure_has_all_the_patience(hub, spec, monkeypatch):
    monkeypatch.setattr(model_files, "WEIGHTS_PATIENCE", 0.05)
    hub.fail(lambda _: time.sleep(0.1) or Answer(503), is_shard, times=1, after=2)
    assert_whole(model_files.folder_with_weights(spec))


def test_a_connection_that_breaks_costs_no_file(hub, spec):
    hub.fail(lambda request: replace(answer_as_hub(request), cut_at=100), is_shard, times=1)
    assert_whole(model_files.folder_with_weights(spec))


def test_a_long_outage_is_the_machines_fault(hub, spec, monkeypatch):
    monkeypatch.setattr(model_files, "WEIGHTS_PATIENCE", 0.05)
    hub.fail(Answer(503), is_shard)
    with pytest.raises(StoreDown, match=f"{NAME} could not be downloaded: .*503"):
        model_files.folder_with_weights(spec)


@pytest.mark.parametrize("status", [401, 403, 404])
@pytest.mark.parametrize("step", ["/tree/", "/resolve/"])
def test_a_denial_is_not_waited_out(hub, spec, status, step):
    met = hub.fail(Answer(status), lambda request: step in request.path)
    with pytest.raises(WorkerError, match=f"status {status}.*HF_TOKEN") as raised:
        model_files.folder_with_weights(spec)
    assert len({request.path for request in met}) == len(met)
    assert not is_machine_fault(raised.value)


@pytest.mark.parametrize("setting", [("HF_HUB_OFFLINE", True), ("HF_HUB_CACHE", "/dev/null/cache")])
def test_a_nodes_own_setting_is_no_outage(hub, spec, monkeypatch, setting):
    monkeypatch.setattr(constants, *setting)
    with pytest.raises(WorkerError, match="Check HF_HOME and HF_HUB_OFFLINE"):
        model_files.folder_with_weights(spec)


def test_a_full_disk_is_the_machines_fault(spec, monkeypatch):
    def fill_the_disk(*_, **__):
        Path("/dev/full").write_text("weights")

    monkeypatch.setattr(model_files, "snapshot_download", fill_the_disk)
    with pytest.raises(OSError) as raised:
        model_files.folder_with_weights(spec)
    assert is_machine_fault(raised.value)
