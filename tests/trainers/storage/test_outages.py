"""How long an outage is waited out, on a clock that only the test moves."""

from types import SimpleNamespace

import pytest

from trainers.storage import outages
from trainers.storage.outages import Patience, StoreDown

OUTAGE = [0.5, 1, 2, 4, 8, 15, 15, 4.5]


@pytest.mark.parametrize(
    ("reaches", "expected"),
    [([1] * 9, OUTAGE), ([1, 1, 1, 2, *[2] * 8], [0.5, 1, 2, *OUTAGE])],
    ids=["old ground", "new ground"],
)
def test_patience_is_renewed_by_new_ground_alone(monkeypatch, reaches, expected):
    """Each try transfers for an hour, and then fails."""
    patience, positions, hours, pauses = Patience(50), iter(reaches), [], []
    clock = SimpleNamespace(monotonic=lambda: 3600 * len(hours) + sum(pauses), sleep=pauses.append)
    monkeypatch.setattr(outages, "time", clock)

    def transfer():
        hours.append(None)
        patience.reached(next(positions))
        raise StoreDown

    with pytest.raises(StoreDown):
        patience.tried(transfer)
    assert pauses == expected


def test_ctrl_c_is_never_taken_for_an_outage():
    tries = []

    def interrupted():
        tries.append(None)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Patience(1).tried(interrupted, lambda _: True)
    assert len(tries) == 1
