import pytest

from orchestrator import InputError, events, inspect_data, load_config
from orchestrator.data.preparation import prepare_data
from orchestrator.data.tokens import chunks
from orchestrator.data.tokens.executor import FEW_CHUNKS
from orchestrator.models.model import open_model
from orchestrator.pool import parallel_tokenization
from orchestrator.pool.parallel_tokenization import tokenizing_on_ray, workers_for
from tests.support.cli import raysft, write_config
from tests.support.tiny import chat, uneven_rows, write_jsonl

GIB = 2**30


@pytest.fixture
def config(make_config, tmp_path, monkeypatch):
    """Of 20 chunks, with bad, truncated and dropped rows; any work is worth two workers."""
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 3)
    monkeypatch.setattr(parallel_tokenization, "STARTING_SECONDS", -1)
    monkeypatch.setattr(parallel_tokenization, "workers_for", lambda *_: 2)
    rows = uneven_rows(57, 1)
    for place, row in ((3, {"oops": 1}), (40, chat("disk " * 99, "full")), (50, chat("no answer"))):
        rows.insert(place, row)
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    limits = ("data.max_length=60", "data.validation=null", "data.skip_bad_rows=true")
    return make_config(f"data.train={path}", *limits)


@pytest.fixture
def summary(config, tmp_path_factory, monkeypatch):
    def from_an_empty_cache(config=config):
        monkeypatch.setenv("RAYSFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        return prepare_data(config, open_model(config)).summary()

    return from_an_empty_cache


def test_ray_data_gives_what_one_process_gives(summary, capfd):
    alone = summary()
    assert min(alone["train"][count] for count in ("bad", "truncated", "dropped")) > 0
    assert "Ray Data" not in capfd.readouterr().out
    with tokenizing_on_ray():
        assert summary() == alone
    said, logged = capfd.readouterr()
    assert "Tokenizing with Ray Data, on 2 workers." in said
    assert "Ray Data failed" not in said
    assert "Dataset" not in said + logged


def test_if_ray_fails_midway_this_process_finishes(summary, monkeypatch):
    def failing(file, tokenizer, first, seconds):
        yield tokenizer.tokenize(file.read(first))
        raise RuntimeError("a node died")

    monkeypatch.setattr(parallel_tokenization, "_on_ray", failing)
    with tokenizing_on_ray(), events.gathering_warnings() as warnings:
        finished = summary()
    assert finished == summary()
    assert "Ray Data failed (a node died)" in warnings[0]


def test_a_bad_row_stops_a_large_file_before_ray_starts(config, summary, monkeypatch):
    asked = []
    monkeypatch.setattr(parallel_tokenization, "_on_ray", lambda *work: asked.append(work))
    problem = rf"(?s)1 of the first {3 * FEW_CHUNKS} rows are bad.*rows.jsonl:4"
    with tokenizing_on_ray(), pytest.raises(InputError, match=problem):
        summary(load_config(config, ["data.skip_bad_rows=false"]))
    assert not asked


def test_the_api_and_the_command_line_offer_large_input_to_ray(
    config, tmp_path, monkeypatch, capsys
):
    offers = []
    monkeypatch.setattr(parallel_tokenization, "_on_ray", lambda *work: offers.append(work) or ())
    monkeypatch.setenv("RAYSFT_CACHE", str(tmp_path / "api"))
    inspect_data(config)
    assert len(offers) == 1
    monkeypatch.setenv("RAYSFT_CACHE", str(tmp_path / "cli"))
    assert raysft(capsys, "data", write_config(config, tmp_path / "c.yaml")).status == 0
    assert len(offers) == 2


@pytest.mark.parametrize(
    ("seconds", "cpus", "memory", "workers"),
    [
        (30, 64, 99, 0),
        (100, 2, 99, 0),
        (600, 1, 99, 0),
        (600, 2, 99, 2),
        (600, 64, 4, 4),
        (200, 64, 99, 20),
    ],
)
def test_ray_is_used_only_where_it_saves_time(seconds, cpus, memory, workers):
    assert workers_for(seconds, cpus, memory * GIB) == workers
