"""Whatever the mode, a row stays on one rank; and in one micro-batch, if the objective needs that."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engines import write_rows
from trainers.batching.batches import Batcher
from trainers.batching.tokens import TokenFile
from trainers.distributed.ranks import Ranks
from trainers.job import MicroBatchLimit

CPU = torch.device("cpu")
BATCHERS = st.builds(
    Batcher,
    ranks=st.integers(1, 3).map(lambda size: Ranks(0, size, size, CPU)),
    limit=st.builds(
        MicroBatchLimit, st.none() | st.integers(1, 4), st.none() | st.integers(9, 150)
    ),
    packed=st.booleans(),
    lockstep=st.just(True),
    whole_rows=st.booleans(),
    long_from=st.none() | st.just(25),
    fewest_passes=st.booleans(),
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return TokenFile(write_rows(tmp_path_factory.mktemp("rows") / "rows", [1, 3, 1, 2, 4, 1, 1, 2]))


def on_every_rank(batcher, file, rows):
    ranks = (replace(batcher.ranks, rank=rank) for rank in range(batcher.ranks.size))
    return [list(replace(batcher, ranks=one).batches(file, rows)) for one in ranks]


@given(batcher=BATCHERS, rows=st.lists(st.integers(0, 7), unique=True))
def test_a_row_is_never_torn(file, batcher, rows):
    shares = on_every_rank(replace(batcher, shared=batcher.packed), file, rows)
    assert len(set(map(len, shares))) == 1
    batches = [micro.indices for share in shares for micro in share]
    assert sorted(index for batch in batches for index in batch) == sorted(file.sequences_in(rows))
    held = [{index for micro in share for index in micro.indices} for share in shares]
    whole = [list(file.sequences_of(row)) for row in rows]
    for row in whole:
        assert any(set(row) <= indices for indices in held)
        if batcher.whole_rows:
            [batch] = [batch for batch in batches if row[0] in batch]
            assert batch[batch.index(row[0]) :][: len(row)] == row
    for batch in batches:
        if not (batcher.whole_rows and batch in whole):
            assert len(batch) <= (batcher.limit.sequences or 99)


def test_where_passes_are_costly_the_ranks_get_equally_many_sequences(tmp_path):
    file = TokenFile(write_rows(tmp_path / "rows", [3, 1, 1, 1], prompts=[2, 200, 2, 2]))
    batcher = Batcher(Ranks(0, 2, 2, CPU), MicroBatchLimit(1), True, True, fewest_passes=True)
    assert list(map(len, on_every_rank(batcher, file, range(4)))) == [3, 3]
