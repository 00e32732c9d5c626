"""Runs and data on a store that fails or changes. How each kind of store fails is tested with `Store`."""

import pytest

from orchestrator.files.remote import local_data
from orchestrator.runs.copies import local_records
from orchestrator.runs.lease import Lease
from orchestrator.runs.output import opened
from tests.support import gcs
from tests.support.faulty import faulty_server
from trainers.storage.stores import Store


@pytest.fixture
def server(monkeypatch):
    with faulty_server(gcs.Gcs()) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.endpoint)
        for name, value in gcs.HASTY.items():
            monkeypatch.setattr(name, value)
        yield server


@pytest.fixture
def store(server):
    return Store("gs://bucket/runs", patience=10)


def test_a_live_runs_records_are_read_as_they_come(server, store):
    for name in ("record.json", ".lease"):
        store.write(f"run/{name}", b"{}")

    def go_on(_):
        store.write("run/record.json", b'{"status": "finished"}')
        store.delete("run/.lease")

    server.fail(go_on, lambda request: ".lease" in request.path, times=1)
    copy = local_records(store.uri) / "run"
    assert [(p.name, b"finished" in p.read_bytes()) for p in copy.iterdir()] == [
        ("record.json", True)
    ]


def test_data_at_the_top_of_a_bucket_needs_only_the_right_to_its_objects(server):
    Store("gs://bucket").write("top.jsonl", b"{}")
    assert (local_data("gs://bucket/top*.jsonl").parent / "top.jsonl").read_bytes() == b"{}"


@pytest.mark.parametrize("arrives", [False, True])
def test_a_lease_is_taken_through_an_outage(server, store, monkeypatch, arrives):
    monkeypatch.setattr("orchestrator.runs.lease.LEASE_SECONDS", 3.0)

    def fail(request):
        if arrives:
            server.behind(request)
        return gcs.outage()

    met = server.fail(fail, lambda request: request.method == "PUT", times=1)
    Lease(store.uri).release()
    assert met and store.entry(".lease") is None


def test_a_runs_last_uploads_outlive_an_outage_at_each_file(server, store, monkeypatch):
    monkeypatch.setattr("orchestrator.runs.lease.LEASE_SECONDS", 3.0)
    monkeypatch.setattr("orchestrator.runs.mirror.ROUND_SECONDS", 600)
    failed, names = set(), ["a", "b", "c", "record.json"]

    def once_each(request):
        if (
            name := next((n for n in names if f"<{n}>".encode() in request.body), None)
        ) and name not in failed:
            failed.add(name)
            return gcs.outage()
        return None

    with opened(f"{store.uri}/run", 0.03 / 60) as (path, _):
        server.fault = once_each
        for name in names:
            (path / name).write_text(f"<{name}>")
    assert sorted(failed) == list(store.listing("run")) == names
    # Until the record is there, the other files would pass for a stranger's.
    assert [b"<record.json>" in r.body for r in server.requests if b"<" in r.body][:2] == [True] * 2
