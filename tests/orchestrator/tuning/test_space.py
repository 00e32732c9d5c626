"""What a sweep decides without Ray: its points, and what it refuses."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import InputError, load_config
from orchestrator.tuning.search import Sampler
from orchestrator.tuning.space import Space, rounded
from tests.support.cli import raysft, write_config

BASE = {"model": {"path": "some/model"}, "data": {"train": "train.jsonl"}}


def space(*overrides):
    return Space(load_config(BASE, overrides))


def test_lists_alone_make_a_grid():
    grid = space("sweep.space={train.lr: [1e-4, 1e-3], lora.rank: [4, 8, 16]}")
    assert [tuple(point.values()) for point in grid.points()] == [
        (lr, rank) for lr in (1e-4, 1e-3) for rank in (4, 8, 16)
    ]


def test_fewer_trials_than_the_grid_are_drawn_without_repeats():
    points = list(space("sweep={space: {seed: [1, 2, 3], lora.rank: [4, 8]}, trials: 5}").points())
    assert len({tuple(point.values()) for point in points}) == 5


def test_random_points_follow_the_seed_and_keep_to_their_ranges():
    sweep = "sweep={space: {train.lr: {loguniform: [1e-5, 1e-3]}, lora.rank: {randint: [1, 3]}}, trials: 90}"
    points = list(space(sweep).points())
    assert points == list(space(sweep).points()) != list(space(sweep, "seed=1").points())
    assert {point["lora.rank"] for point in points} == {1, 2, 3}
    rates = [point["train.lr"] for point in points]
    assert 1e-5 <= min(rates) <= max(rates) <= 1e-3
    assert 30 < sum(rate < 1e-4 for rate in rates) < 60


def test_an_override_replaces_or_removes_one_key():
    both = "sweep.space={train.lr: [1e-4], lora.rank: [4, 8]}"
    changed = space(both, "sweep.space.train.lr=[2e-4, 3e-4]", "sweep.space.lora.rank=null")
    assert changed.dimensions == {"train.lr": [2e-4, 3e-4]}


@pytest.mark.parametrize(
    "files", ["data.train: [a.jsonl, b.jsonl]", "data: {train: [a.jsonl, b.jsonl]}"]
)
def test_swept_files_are_found_from_the_configs_folder(tmp_path, files):
    path = tmp_path / "c.yaml"
    path.write_text(
        f"model: {{path: some/model}}\ndata: {{train: a.jsonl}}\nsweep: {{space: {{{files}}}}}"
    )
    points = Space(load_config(path)).points()
    assert [point["data.train"] for point in points] == [f"{tmp_path}/{n}.jsonl" for n in "ab"]


def test_alpha_follows_rank_on_request():
    grid = space("sweep={space: {lora.rank: [4, 16]}, alpha_per_rank: 2}")
    assert [grid.config_of(point).lora.alpha for point in grid.points()] == [8, 32]


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ("{search: optuna}", "optuna needs a sweep.space"),
        ("{space: {train.rl: [1]}}", "Did you mean train.lr"),
        ("{space: {train.lr: 1e-4}}", "give train.lr a list"),
        ("{space: {train.lr: {loguniform: [0, 1]}}}", "two positive numbers"),
        ("{space: {train.lr: {uniform: [2, 1]}}}", "the lower first"),
        ("{space: {lora.rank: [4, 0]}}", "at lora.rank=0: lora.rank should be greater"),
        ("{space: {lora.rank: {uniform: [1.5, 8]}}}", "lora.rank should be a valid integer"),
        ("{space: {lora.rank: [4, 4]}}", "twice"),
        ("{space: {name: [a, b]}}", "same for all trials"),
        ("{space: {train.rl: , lora.rank: [4]}}", "unknown key sweep.space.train.rl"),
        ("{space: {train.lr: {uniform: [0, 1]}}, search: grid}", "a list for every key"),
        ("{space: {lora.alpha: [4, 8]}, alpha_per_rank: 2}", "alpha is not swept"),
    ],
)
def test_a_bad_space_is_refused(sweep, message):
    with pytest.raises(InputError, match=message):
        space(f"sweep={sweep}")


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_a_range_of_a_whole_number_gives_whole_numbers(search):
    ranges = "{lora.rank: {loguniform: [4, 64]}, train.warmup: {uniform: [0, 9]}}"
    swept = space(f"sweep={{space: {ranges}, search: {search}}}")
    points = list(swept.points())
    if search == "optuna":
        sampler = Sampler(swept, [])
        points = [sampler.draw() for _ in range(12)]
    ranks = {swept.config_of(point).lora.rank for point in points}
    assert len(ranks) > 6 and min(ranks) >= 4 and max(ranks) <= 64


def test_values_that_may_be_secret_are_not_swept(make_config, capsys, tmp_path):
    config = make_config("sweep.space={env.DB_PWD: [hunter2, hunter3]}")
    result = raysft(capsys, "sweep", write_config(config, tmp_path / "c.yaml"))
    assert (result.status, config.output.exists()) == (2, False)
    assert "env.DB_PWD may hold secrets" in result.err
    assert "hunter" not in result.err + str(config.recorded())


@pytest.mark.parametrize("sweep", ["null", "{}", "{minutes: 30}"])
def test_without_a_space_the_search_is_the_default(sweep):
    assert space(f"sweep={sweep}").search == "default"
    assert list(space(f"sweep={sweep}", "lora=null").dimensions) == ["train.lr"]


def test_only_a_best_value_at_an_edge_gets_a_hint():
    swept = space(
        "sweep.space={train.lr: {loguniform: [1e-5, 1e-3]}, lora.rank: [4, 8, 16], seed: [1, 2]}"
    )
    assert swept.hints({"train.lr": 1e-4, "lora.rank": 8, "seed": 1}) == []
    rate, rank = swept.hints({"train.lr": 9e-4, "lora.rank": 4, "seed": 1})
    assert ("train.lr" in rate, "higher" in rate, "lower" in rank) == (True, True, True)


@given(st.floats(1e-9, 1e3), st.floats(1e-4, 1e3), st.floats(0, 1))
def test_rounding_stays_within_the_range(low, width, share):
    high = low * (1 + width)
    value = low + share * (high - low)
    assert low <= rounded("train.lr", value, [low, high]) <= high
    assert abs(rounded("train.lr", value, [low, high]) - value) <= 0.06 * (high - low)
