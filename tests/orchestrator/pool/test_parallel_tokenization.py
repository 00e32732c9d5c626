import pytest

from orchestrator import InputError, inspect_data
from orchestrator.data.tokens import spool
from orchestrator.data.tokens.encoding import Encoder
from orchestrator.data.tokens.splits import FEW_CHUNKS
from orchestrator.pool import parallel_tokenization as spreading
from tests.support.tiny import chat, uneven_rows, write_jsonl

GIB = 2**30


@pytest.fixture
def summary(make_config, tmp_path, monkeypatch):
    """Of 60 rows, among them bad, truncated and dropped ones; each time from an empty cache."""
    rows = uneven_rows(57, 1)
    for place, row in ((3, {"oops": 1}), (40, chat("disk " * 99, "full")), (50, chat("no answer"))):
        rows.insert(place, row)
    path = write_jsonl(tmp_path / "rows.jsonl", rows)

    def run(name, chunk_rows, skip=True):
        monkeypatch.setenv("RAYSFT_CACHE", str(tmp_path / name))
        monkeypatch.setattr(spool, "CHUNK_ROWS", chunk_rows)
        limits = ("data.max_length=60", "data.validation=null", f"data.skip_bad_rows={skip}")
        return inspect_data(make_config(f"data.train={path}", *limits))

    return run


@pytest.fixture
def worth_spreading(monkeypatch):
    monkeypatch.setattr(spreading, "STARTING_SECONDS", -1)
    monkeypatch.setattr(spreading, "workers_for", lambda *_: 2)


def test_ray_data_gives_what_one_process_gives(summary, worth_spreading, monkeypatch, capsys):
    alone = summary("alone", 1000)
    assert min(alone["train"][count] for count in ("bad", "truncated", "dropped")) > 0
    read, here = spool.Spool.read, []
    monkeypatch.setattr(spool.Spool, "read", lambda self, i: here.append(i) or read(self, i))
    assert summary("spread", 3) == alone
    assert here == list(range(FEW_CHUNKS)), capsys.readouterr().out


def test_if_ray_fails_midway_this_process_finishes(summary, worth_spreading, monkeypatch, capsys):
    def failing(
        spooled,
        first,
        seconds,
        encoder,
    ):
        yield encoder.encode(spooled.read(first))
        raise RuntimeError("a node died")

    monkeypatch.setattr(spreading, "_on_ray", failing)
    assert summary("failed", 3) == summary("alone", 1000)
    assert "Ray Data failed (a node died)" in capsys.readouterr().out


def test_a_bad_row_stops_a_large_file_early(summary, monkeypatch):
    encode, chunks = Encoder.encode, []
    monkeypatch.setattr(Encoder, "encode", lambda self, c: chunks.append(c) or encode(self, c))
    with pytest.raises(InputError, match=r"(?s)1 of the first 16 rows are bad.*rows.jsonl:4"):
        summary("stopped", 2, skip=False)
    assert len(chunks) == FEW_CHUNKS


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
    assert spreading.workers_for(seconds, cpus, memory * GIB) == workers
