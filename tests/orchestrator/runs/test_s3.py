"""Against a real S3 server."""

import json
from pathlib import Path

import psutil
import pytest

from orchestrator import InputError, RunFailed, events, inspect_data, load_config, train
from orchestrator.models.model import open_model
from orchestrator.runs.copies import local_run
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.lease import Lease
from orchestrator.runs.output import opened
from tests.support import plain, s3
from tests.support.chaos import Victim
from tests.support.cli import raysft, write_config
from tests.support.clusters import assert_nothing_left, ray_cluster
from tests.support.faulty import Answer, faulty_server, passing_on
from tests.support.runs import Run, assert_same_curves
from tests.support.waiting import wait_for
from trainers.storage.stores import Store, StoreDown


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if s3.WEED is None:
        pytest.skip(s3.ABSENT)
    with s3.s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr("orchestrator.runs.lease.LEASE_SECONDS", 3.0)


@pytest.fixture(scope="module")
def inputs(server, tiny_model, data_files):
    data = s3.put_folder(data_files["train"].parent, "s3://bucket/data")
    model = s3.put_folder(tiny_model(), "s3://bucket/models/tiny")
    return [f"model.path={model}", *(f"data.{name}={data}/{name}.jsonl" for name in data_files)]


def test_a_run_trains_and_resumes_with_nothing_but_the_store_shared(
    server, inputs, short_lease, make_config, tmp_path, capsys, monkeypatch
):
    schedule = ["train.steps=120", "train.eval_every=20", "train.patience=null", "train.lr=1e-3"]
    place = ["output=s3://bucket/runs", "parallel={engine: fsdp, workers: 2}"]
    config, uri = (
        make_config(*schedule, *inputs, *place, "blind_test.max_new_tokens=3"),
        "s3://bucket/runs/run",
    )
    with ray_cluster() as nodes:
        for name in "ab":
            with monkeypatch.context() as node:
                node.setenv("RAYSFT_CACHE", str(tmp_path / name))
                nodes.add(1)
        with Victim(config, nodes, tmp_path) as victim:
            victim.command.wait_until(
                lambda: Store(uri).entry("checkpoints/step-000020/state.json")
            )
            # A frozen worker cannot leave by itself, and must go with its driver all the same.
            psutil.Process(victim.record["hardware"][0]["pid"]).suspend()
            victim.command.process.kill()
            assert_nothing_left()
        record = train(config)
        assert_nothing_left()
    assert [attempt["status"] for attempt in record["attempts"]] == ["killed", "finished"]
    assert 20 <= record["attempts"][1]["from_step"] < 120
    run = Run(local_run(uri))
    assert (run.record, len(run.predictions)) == (record, 5)
    assert_same_curves(
        run.curves, plain.train(make_config(*schedule), {"target_modules": "all-linear"})
    )
    assert not [name for name in Store(uri).listing() if name.startswith(".")]
    assert not [
        p for p in run.folder.rglob("*") if p.is_file() and s3.SECRET.encode() in p.read_bytes()
    ]
    assert (
        json.loads((run.folder / "adapter/adapter_config.json").read_text())[
            "base_model_name_or_path"
        ]
        == "s3://bucket/models/tiny"
    )

    monkeypatch.chdir(tmp_path)
    (listed,) = json.loads(raysft(capsys, "runs", "s3://bucket/runs", "--json").out)
    assert (listed["path"], listed["status"]) == (uri, "finished")
    assert (
        raysft(capsys, "export", uri, "--merge").status == raysft(capsys, "report", uri).status == 0
    )
    assert Path("run-merged/config.json").exists() and Path("run-report.html").exists()


def test_data_and_model_at_a_uri_are_the_same_as_in_a_folder(inputs, make_config, data_files):
    here, there = make_config(f"data.test={data_files['test']}"), make_config(*inputs)
    assert load_config(there.recorded()) == there
    hashes = [
        {name: split["token_sha256"] for name, split in inspect_data(config).items()}
        for config in (
            here,
            there,
            load_config(there, ["data.train.path=s3://bucket/data/tr*.jsonl"]),
        )
    ]
    assert hashes[0] == hashes[1] == hashes[2]
    assert len({open_model(config).fingerprint for config in (here, there)}) == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=s3://bucket/none.jsonl", "data.train: s3://bucket/none.jsonl: no such file"),
        ("model.path=s3://bucket/none", "model.path: s3://bucket/none holds no files"),
        ("output=s3://key:secret@bucket/runs", "output: should be a path, s3://BUCKET/PATH"),
        ("output=ftp://host/runs", "output: should be a path, s3://BUCKET/PATH"),
    ],
)
def test_a_wrong_uri_is_refused(server, make_config, override, message):
    with pytest.raises(InputError, match=message):
        train(make_config(override))


def test_wrong_credentials_are_refused_at_once(server, make_config, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match=r"output: s3://other/runs/run: .*credentials"):
        train(make_config("output=s3://other/runs"))


def test_a_live_lease_refuses_and_a_dead_one_is_waited_out(server, short_lease):
    first = Lease(uri := "s3://bucket/leased")
    with pytest.raises(InputError, match="Another raysft is working"):
        Lease(uri)
    first._released.set()  # As a driver that is frozen.
    second = Lease(uri)
    first._released.clear()
    with pytest.raises(RunFailed, match="has taken over"):
        first.confirm()
    first.release()
    assert Store(uri).entry(".lease")
    second.release()
    assert Store(uri).listing() == {}


def test_a_partial_checkpoint_is_dropped_but_never_a_strangers(server, short_lease):
    store = Store("s3://bucket/partial")
    for name in ("step-000001/state.json", "step-000001/weights/a", "step-000002/weights/a"):
        store.write(f"checkpoints/{name}", b"x")
    with pytest.raises(InputError, match="is not a run"), opened(store.uri, 1):
        pass
    assert len(store.listing()) == 3
    store.write("record.json", b"{}")
    with opened(store.uri, 1) as (path, _):
        assert RunFolder(path).checkpoint_steps() == [1]
    assert not [name for name in store.listing() if "000002" in name]


def test_an_outage_is_waited_out(server, short_lease, monkeypatch):
    monkeypatch.setattr("orchestrator.runs.lease.PATIENCE_SECONDS", 1)
    with faulty_server(passing_on(server.endpoint)) as front, monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", front.endpoint)
        with events.gathering_warnings() as warnings, opened("s3://bucket/outage", 2) as (path, _):
            front.fail(Answer(503))
            (path / "record.json").write_text("{}")
            with pytest.raises(StoreDown):
                Store("s3://bucket/outage", patience=0).listing()
            wait_for(lambda: warnings, 60)
            front.mend()
    assert Store("s3://bucket/outage").read("record.json") == b"{}"
    assert "did not answer for a while" in warnings[0]


def test_a_result_that_the_store_has_lost_is_made_again_for_export(
    server, trained, tmp_path, capsys
):
    run, name = trained(noise=0), "adapter_model.safetensors"
    store = Store(s3.put_folder(run.folder, "s3://bucket/lost"))
    store.write(f"adapter/{name}", bytes(store.entry(f"adapter/{name}").size))
    assert raysft(capsys, "export", store.uri, "--to", tmp_path / "out").status == 0
    assert (tmp_path / "out" / name).read_bytes() == (run.folder / "adapter" / name).read_bytes()


def test_a_run_in_a_store_is_replaced_and_cleaned(server, make_config, tmp_path, capsys):
    job = write_config(
        make_config("output=s3://bucket/again", "train.steps=2"), tmp_path / "job.yaml"
    )
    assert raysft(capsys, "train", job).status == 0
    assert raysft(capsys, "train", job, "lora.rank=2", "--replace").status == 0
    names = Store("s3://bucket/again").listing()
    assert {name.split("/")[0] for name in names} == {"run"}
    assert Run(local_run("s3://bucket/again/run")).record["config"]["lora"]["rank"] == 2

    assert raysft(capsys, "clean", "s3://bucket/again").status == 0
    gone = set(names) - set(Store("s3://bucket/again").listing())
    assert gone == {name for name in names if name.startswith("run/checkpoints/")} != set()
