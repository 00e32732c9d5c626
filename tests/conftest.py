import gc
import json
import os
import shutil
import signal
from functools import cache, partial
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.update(
    HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false", TRANSFORMERS_VERBOSITY="error"
)
# Many processes share two cores, and a thread that spins while it waits starves them all.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")
# Never the cluster of whoever runs the tests.
os.environ["RAY_ADDRESS"] = "local"
# Nor the metadata server of the machine that they run on.
os.environ["RAYSFT_CLOUD"] = "none"
# A script's `make test &` ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100
)
settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.support")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
collect_ignore = [] if "RAYSFT_TEST_DEVICE" in os.environ else ["gpu"]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the libraries makes a million objects and no garbage, so the collector rests."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Files that start Ray go first, so that no process is left with a long one at the end."""

    @cache
    def starts_ray(path):
        return any(sign in path.read_text() for sign in ("support.clusters", "support.processes"))

    items.sort(key=lambda item: -starts_ray(item.path) * item.path.stat().st_size)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["RAYSFT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # For what the processes of one test run share.
    base = tmp_path_factory.getbasetemp()
    os.environ["RAYSFT_TEST_SHARED"] = str(
        base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    )
    yield
    from tests.support.gloo import end_groups

    end_groups()


@pytest.fixture(autouse=True)
def terminal():
    from orchestrator.cli.display.training import RunView
    from orchestrator.cli.terminal import showing

    with showing(RunView) as shown:
        yield shown


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the outside data in ../shared/data is absent")
    return SHARED_DATA


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.tiny import make_model

    return cache(
        lambda kind="llama", **changes: make_model(tmp_path_factory.mktemp(kind), kind, **changes)
    )


@pytest.fixture(scope="session")
def data_files(tmp_path_factory):
    from tests.support.tiny import uneven_rows, write_jsonl

    folder = tmp_path_factory.mktemp("data")
    sizes = {"train": 17, "validation": 7, "test": 5}
    return {
        name: write_jsonl(folder / f"{name}.jsonl", uneven_rows(n, n)) for name, n in sizes.items()
    }


@pytest.fixture(scope="session")
def pair_data(tmp_path_factory):
    """The overrides that give a config preference pairs."""
    from tests.support.pairs import write_pairs

    folder, sizes = tmp_path_factory.mktemp("pairs"), {"train": 17, "validation": 7}
    return [f"data.{name}={write_pairs(folder / f'{name}.jsonl', n)}" for name, n in sizes.items()]


@pytest.fixture
def make_config(tmp_path, tiny_model, data_files):
    """Six steps of 4 on 17 rows: step 5 holds one row, and step 6 opens the second epoch."""
    from orchestrator import load_config

    def make(*overrides, kind="llama"):
        return load_config(
            {
                "output": tmp_path / "runs",
                "model": {"path": tiny_model(kind)},
                "data": {"train": data_files["train"], "validation": data_files["validation"]},
                "lora": {"rank": 4, "alpha": 8},
                "train": {"steps": 6, "global_batch": 4, "lr": 3e-3, "warmup": 1, "eval_every": 3},
            },
            overrides,
        )

    return make


@pytest.fixture(scope="session")
def train_on_gloo():
    """`raysft train` with all its real parts but Ray, and no report unless one is asked for."""
    from orchestrator.workflows.train import train_run
    from tests.support.gloo import GlooPool
    from tests.support.runs import Run

    def run(config, pause_at=None, report=None, new_pool=GlooPool, **options):
        train_run(config, partial(new_pool, **options), until_step=pause_at, report=report)
        return Run(config.output / config.name)

    return run


@pytest.fixture(scope="session")
def copy_of_run(train_on_gloo, tmp_path_factory):
    """As `train_on_gloo`, for a run that a test only starts from: each kind is trained once."""
    from tests.support.runs import Run

    kept = {}

    def run(config, pause_at=None):
        folder = config.output / config.name
        kind = config.model_dump_json(exclude={"output", "name"}), pause_at
        if folder.exists():
            return train_on_gloo(config, pause_at)
        if kind not in kept:
            train_on_gloo(config, pause_at)
            kept[kind] = shutil.copytree(folder, tmp_path_factory.mktemp("kept") / "run")
            return Run(folder)
        record = Run(shutil.copytree(kept[kind], folder)).record | {"name": config.name}
        record["config"] |= {"name": config.name, "output": str(config.output)}
        (folder / "record.json").write_text(json.dumps(record))
        return Run(folder)

    return run
