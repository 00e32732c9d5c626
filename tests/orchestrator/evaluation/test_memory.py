import re

import pytest

from orchestrator import InputError
from orchestrator.planning.hardware import GIB, RESERVED_BYTES, USABLE_SHARE, Hardware
from tests.orchestrator.evaluation.pools import WatchedPools
from tests.support.gloo import GlooPool
from tests.support.runs import evaluate_on_gloo


def card(usable_bytes):
    return Hardware((usable_bytes + RESERVED_BYTES) / USABLE_SHARE / GIB)


@pytest.mark.parametrize("known", [True, False])
def test_a_test_that_cannot_fit_is_refused_before_training(
    make_config, train_on_gloo, tested, known
):
    """Before any worker starts, where the cluster names its cards."""

    class Small(GlooPool):
        def survey(self):
            return card(5e7) if known else None

        def start(self, layout):
            assert not known
            super().start(layout)
            self.hardware = card(5e7)

        def run(self, *_):
            pytest.fail("It trained.")

    with pytest.raises(InputError, match=r"blind test needs .* blind_test\.max_new_tokens="):
        train_on_gloo(make_config(*tested, "blind_test.max_new_tokens=1000000"), new_pool=Small)


def test_what_cannot_fit_is_refused_with_remedies_that_work(
    make_config, train_on_gloo, tested, tiny_model
):
    model = f"model={{path: {tiny_model(num_hidden_layers=5)}, dtype: float32}}"
    run = train_on_gloo(make_config(*tested, model, "train.steps=2"))
    # Thousands of tokens from a random model would only take time.
    pools = WatchedPools(card(3e6), most_tokens=1)
    for wish, remedies in [
        ("blind_test={batch: 5, max_new_tokens: 1500}", ["batch"]),
        ("blind_test={max_new_tokens: 3500}", ["workers", "max_new_tokens"]),
    ]:
        with pytest.raises(InputError, match=r"needs about .* \(.*test.jsonl:\d\)") as refusal:
            evaluate_on_gloo(run.folder, [wish], pools)
        assert not pools.jobs
        offered = re.findall(r"blind_test\.(\w+)=(\w+)", str(refusal.value))
        assert [key for key, _ in offered] == remedies
        for key, value in offered:
            assert (
                evaluate_on_gloo(run.folder, [wish, f"blind_test.{key}={value}"], pools)["rows"]
                == 5
            )
        pools.jobs.clear()
