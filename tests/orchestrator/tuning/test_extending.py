import pytest

from orchestrator import InputError, load_config
from orchestrator.tuning.extending import extend
from orchestrator.tuning.space import Space
from orchestrator.tuning.sweep_state import SweepFolder, SweepState

BASE = {"model": {"path": "some/model"}, "data": {"train": "train.jsonl"}}


@pytest.fixture
def extended(tmp_path):
    """Gives the points before, and after."""

    def points(old, new):
        before, after = (Space(load_config(BASE, [f"sweep={text}"])) for text in (old, new))
        state = SweepState(after, SweepFolder(tmp_path), None)
        known = [state.add(params).params for params in before.points()]
        extend(state, before)
        return known, [trial.params for trial in state.trials]

    return points


def test_more_values_add_only_their_points(extended):
    known, points = extended("{space: {lora.rank: [4, 8]}}", "{space: {lora.rank: [2, 4, 8, 16]}}")
    assert points == [*known, {"lora.rank": 2}, {"lora.rank": 16}]


def test_a_new_key_takes_the_old_trials_at_the_configs_value(extended):
    _, points = extended(
        "{space: {train.lr: [0.1]}}", "{space: {lora.rank: [8, 16], train.lr: [0.1]}}"
    )
    assert points == [{"train.lr": 0.1, "lora.rank": rank} for rank in (8, 16)]


@pytest.mark.parametrize("values", ["{uniform: [0.1, 0.2]}", str(list(range(1, 20)))])
def test_more_trials_add_as_many_new_points(extended, values):
    known, points = extended(*(f"{{space: {{train.lr: {values}}}, trials: {n}}}" for n in (4, 7)))
    assert points[:4] == known and len({point["train.lr"] for point in points}) == len(points) == 7


def test_a_wider_range_gets_its_share_of_points_and_the_same_one_none(extended):
    narrow, wide = (
        f"{{space: {{train.lr: {{uniform: [0, {top}]}}}}, trials: 40}}" for top in (1, 2)
    )
    known, points = extended(narrow, wide)
    assert points[:40] == known and 12 < len(points[40:]) < 28
    assert all(1 < point["train.lr"] <= 2 for point in points[40:])
    assert extended(narrow, narrow) == (known, known)


@pytest.mark.parametrize(
    ("space", "lost"),
    [
        ("{lora.rank: [8, 16]}", "lora.rank=4"),
        ("{train.lr: [0.1]}", "lora.rank=4"),
        ("{lora.rank: [4, 8], train.lr: [0.1]}", "train.lr=0.0001"),
    ],
)
def test_a_space_that_leaves_out_a_trial_is_refused(extended, space, lost):
    with pytest.raises(InputError, match=f"no longer has {lost}, which trial 1 has"):
        extended("{space: {lora.rank: [4, 8]}}", f"{{space: {space}}}")


def test_a_new_value_in_a_sampled_grid_is_tried(extended):
    known, points = extended(*(f"{{space: {{seed: {list(range(n))}}}, trials: 2}}" for n in (5, 6)))
    assert points == [*known, {"seed": 5}]


def test_no_extension_records_a_secret_and_an_old_sweep_over_one_goes_on(extended):
    with pytest.raises(InputError, match="env may hold secrets"):
        extended("{space: {seed: [1]}}", "{space: {seed: [1], env: [{}, {HF_TOKEN: x}]}}")
    old = "{space: {env.MY_FLAG: [a, b], train.lr: {uniform: [0, 1]}}, trials: 4}"
    known, points = extended(old.replace("a, b", "<redacted>"), old)
    assert points == known
