"""Spot notices, a lack of memory and slow downloads, on real Ray."""

import signal
import threading
from collections import Counter

import pytest
from transformers import AutoModelForCausalLM

from orchestrator import sweep
from orchestrator.pool.inventory import draining_nodes
from tests.support import plain, short_of_memory
from tests.support.chaos import Victim
from tests.support.cli import write_config
from tests.support.clusters import assert_nothing_left, ray_cluster
from tests.support.mock_servers import Hub, Metadata
from tests.support.processes import Command
from tests.support.runs import Run, assert_same_curves
from tests.support.tiny import make_tokenizer

ALL_LINEAR = {"target_modules": "all-linear"}
ENDLESS = ["train.steps=1000000", "train.eval_every=100000", "train.patience=null", "train.lr=1e-4"]


@pytest.fixture
def add_node():
    def add(gpus, **environment):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, str(value))
            # The hub's library reads its settings when it is imported.
            return nodes.add(gpus, forked="HF_ENDPOINT" not in environment)

    with ray_cluster() as nodes:
        add.nodes = nodes
        yield add
        assert_nothing_left()


@pytest.mark.slow
def test_a_spot_notice_loses_no_step(add_node, make_config, tmp_path, train_on_gloo):
    config = make_config(*ENDLESS, "parallel={workers: [1, 2], retries: 0}")
    with Metadata() as noticing, Metadata() as refusing:
        refusing.answer = lambda *_: (403, "")
        taken = add_node(1, RAYSFT_CLOUD="aws", RAYSFT_METADATA_URL=noticing.url)
        add_node(1, RAYSFT_CLOUD="gcp", RAYSFT_METADATA_URL=refusing.url)
        with Victim(config, add_node.nodes, tmp_path) as victim:
            command = victim.command
            victim.wait_for_step(5)
            command.wait_until(lambda: "Spot notices cannot be read" in command.output)
            noticing.notice = True
            command.wait_until(
                lambda: taken.node_id in draining_nodes() or not taken.any_processes_alive()
            )
            command.wait_until(lambda: len(victim.record["attempts"]) == 2)
            add_node.nodes.remove(taken)
            victim.wait_for_step(victim.step + 5)
            command.process.send_signal(signal.SIGTERM)
            assert command.finish() == 130
    assert command.output.count("Spot notices cannot be read") == 1
    assert "so its workers move" in command.output
    run = Run(config.output / "run")
    first, second = run.record["attempts"]
    assert (first["workers"], first["status"], second["workers"]) == (2, "moved", 1)
    assert (second["from_step"], run.record["steps_lost"]) == (first["to_step"], 0)
    whole = train_on_gloo(make_config(*ENDLESS, "name=whole"), run.record["last_step"])
    assert run.curve("loss") == pytest.approx(whole.curve("loss"), abs=1e-4)


@pytest.mark.slow
def test_a_run_goes_on_after_a_rank_has_run_out_of_memory(add_node, make_config, tmp_path):
    rows = short_of_memory.even_rows(tmp_path)
    config = make_config(*rows, "parallel={engine: fsdp, workers: 2, retries: 0}")
    add_node(2, **short_of_memory.node_environment(rows=2, rank=1, from_step=5))
    with Command("train", write_config(config, tmp_path / "c.yaml"), folder=tmp_path) as command:
        assert command.finish() == 0
    assert "Out of memory while training" in command.output
    run = Run(config.output / "run")
    assert [entry["micro_batch"] for entry in run.record["out_of_memory"]] == [4]
    assert "can't allocate memory" in (run.folder / "error.log").read_text()
    assert_same_curves(run.curves, plain.train(config, ALL_LINEAR))


@pytest.mark.slow
def test_a_peers_error_that_is_heard_first_does_not_hide_the_cause(make_config, tmp_path):
    config = make_config(*short_of_memory.even_rows(tmp_path), "parallel={workers: 2, retries: 0}")
    env = short_of_memory.node_environment(rows=2, rank=1, echo=True)
    file = write_config(config, tmp_path / "c.yaml")
    with Command("train", file, folder=tmp_path, env=env) as command:
        assert command.finish() == 0
    first, _ = Run(config.output / "run").record["attempts"]
    assert first["cause"].startswith("Out of memory while training")


@pytest.mark.slow
def test_one_trials_lack_of_memory_teaches_the_sweep(add_node, make_config, tmp_path):
    rows = short_of_memory.even_rows(tmp_path)
    space = "sweep={space: {train.lr: [1e-3, 2e-3, 3e-3]}, prune: false}"
    config = make_config(*rows, space, "parallel.retries=0")
    add_node(1, **short_of_memory.node_environment(rows=4))
    trials = sweep(config)["trials"]
    assert [trial["status"] for trial in trials] == ["completed"] * 3
    runs = [Run(config.output / "run" / trial["folder"]) for trial in trials]
    assert Counter(len(run.record["out_of_memory"]) for run in runs) == {1: 1, 0: 2}
    assert {run.record["plan"]["micro_batch"] for run in runs} == {4}
    for run in runs:
        alone = make_config(*rows, f"train.lr={run.record['config']['train']['lr']}")
        assert_same_curves(run.curves, plain.train(alone, ALL_LINEAR))


@pytest.mark.slow
def test_a_stuck_download_is_found_and_a_slow_one_is_waited_for(
    add_node, make_config, tiny_model, tmp_path
):
    hang_seconds, published = 15, tmp_path / "published"
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    model.save_pretrained(published, max_shard_size=sum(p.nbytes for p in model.parameters()) // 8)
    make_tokenizer().save_pretrained(published)
    assert len(list(published.glob("*.safetensors"))) >= 6
    config = make_config(
        f"parallel={{engine: fsdp, workers: 3, hang_minutes: {hang_seconds / 60}}}"
    )
    mended, link = threading.Event(), threading.Lock()

    def hold(name):
        """Nothing until the group has been replaced; then a shard every third of the limit."""
        if name.endswith(".safetensors") and not mended.is_set():
            slow.closed.wait()
        elif name.endswith(".safetensors"):
            with link:
                slow.closed.wait(hang_seconds / 3)

    def served_by(hub, cache):
        places = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / cache)}
        return {**places, "HF_HUB_OFFLINE": "0", "HF_HUB_DOWNLOAD_TIMEOUT": "3600"}

    with Hub(published) as fast, Hub(published, hold) as slow:
        add_node(1, **served_by(fast, "fast"))
        add_node(2, **served_by(slow, "slow"))  # One of its ranks polls the other's locks.
        arguments = ["train", write_config(config, tmp_path / "c.yaml"), "model.path=org/tiny"]
        with Command(*arguments, folder=tmp_path, env=served_by(fast, "driver")) as command:
            command.wait_until(lambda: "Trying again" in command.output)
            mended.set()
            assert command.finish() == 0
    run = Run(config.output / "run")
    assert [attempt["status"] for attempt in run.record["attempts"]] == ["failed", "finished"]
    assert "has downloaded none of the model for 15 s" in run.record["attempts"][0]["cause"]
    assert_same_curves(run.curves, plain.train(config, ALL_LINEAR))
