import re
from functools import partial

import pytest

from orchestrator import InputError, inspect_data, load_config
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.plan import make_plan
from orchestrator.runs.folder import RunFolder
from orchestrator.training.inputs import Checker
from tests.support.gloo import GlooPool
from tests.support.tiny import chat, write_jsonl


class SmallGpus(GlooPool):
    def __init__(self, gib, *_, **options):
        super().__init__()
        self.hardware = Hardware(gib, on_gpu=True, most_workers=1)

    def survey(self):
        return self.hardware


@pytest.mark.parametrize("keys", [[], ["data.overlong=drop"], ["parallel=auto"]])
def test_the_refusal_gives_the_length_that_fits_and_its_cost(
    keys, make_config, tiny_model, tmp_path, train_on_gloo
):
    rows = write_jsonl(tmp_path / "r.jsonl", [chat("a", " red" * n) for n in (9, 20, 90_000)])
    model = tiny_model(max_position_embeddings=2**17, hidden_size=256, intermediate_size=2048)
    config = make_config(f"data.train={rows}", f"model.path={model}")
    shape = Checker().check(config, None, RunFolder(tmp_path)).shape
    with pytest.raises(InputError) as refusal:
        train_on_gloo(load_config(config, keys), new_pool=partial(SmallGpus, 1.5))
    advice = r"data.max_length=(\d+) does, and would (?:cut|drop) 1 of 10 rows and lose ([\d.]+)%"
    length, share = re.search(advice, str(refusal.value)).groups()

    plans = (make_plan(config, shape, SmallGpus(1.5).hardware, int(length) + n) for n in (0, 1))
    assert [plan.fits for plan in plans] == [True, False]
    splits = inspect_data(load_config(config, [*keys, f"data.max_length={length}"])).values()
    lost = sum(split["audit"]["lost_labelled_tokens"] for split in splits)
    assert share == f"{100 * lost / (lost + sum(s['labelled_tokens'] for s in splits)):.1f}"
