import pytest

from orchestrator import InputError, inspect_data, load_config


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"data.train": [{"path": "a", "wieght": 1}]}, "Did you mean weight"),
        ({"data.train": [{"path": "a", "weight": 1}, "b"]}, "on every source or on none"),
        ({"data.train": {"path": "a", "hub": "b"}}, "either `path` or `hub`"),
        ({"data.test": {"path": "a", "weight": 1}}, "data.test takes no `weight`"),
        ({"data.train": {"path": "ftp://bucket/a"}}, "data.train.*s3://"),
        ({"data.train": ["a", "b"], "data.train.rows": 1}, "several sources"),
    ],
)
def test_a_source_that_makes_no_sense_is_refused(make_config, data, message):
    with pytest.raises(InputError, match=message):
        load_config(make_config(), data)


def test_an_override_adds_to_the_only_source(make_config):
    assert inspect_data(make_config("data.train.rows=3"))["train"]["rows"] == 3
