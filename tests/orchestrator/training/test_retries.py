import pytest

from orchestrator.errors import ChosenAgain, MachineFault, WorkersLost
from orchestrator.training.retries import Retries

DISK, LOST, MEMORY = MachineFault("disk"), WorkersLost("lost"), ChosenAgain("memory")


@pytest.mark.parametrize(
    ("limit", "failures", "pauses", "succeeds"),
    [
        (5, [(DISK, 0)] * 6, [10, 30, 90, 270, 300], False),
        (2, [(DISK, 0), (DISK, 0), (DISK, 3), (DISK, 3)], [10, 30, 10, 30], True),
        (2, [(LOST, 0), (LOST, 0)], [0, 10], True),
        (0, [(MEMORY, 0)] * 3, [0, 0, 0], True),
        (3, [(ValueError(), 0)], [], False),
        (3, [(KeyboardInterrupt(), 0)], [], False),
    ],
)
def test_the_loop_pauses_and_gives_up(monkeypatch, limit, failures, pauses, succeeds):
    slept, told, left, saved = [], [], iter(failures), []
    monkeypatch.setattr("tenacity.nap.time.sleep", slept.append)

    def work():
        for error, step in left:
            saved.append(step)
            raise error
        return "done"

    try:
        outcome = Retries(limit).run(work, lambda _, pause: told.append(pause), lambda: saved[-1])
    except BaseException as error:
        outcome = error
    assert outcome == ("done" if succeeds else failures[-1][0])
    assert slept == told == pauses
