import pytest

from tests.support.folders import real_record  # noqa: F401


@pytest.fixture
def tested(data_files):
    return [f"data.test={data_files['test']}", "blind_test.max_new_tokens=6", "train.lr=2e-2"]
