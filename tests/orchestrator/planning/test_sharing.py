import pytest

from orchestrator.planning.hardware import Hardware
from orchestrator.planning.plan import make_plan
from orchestrator.planning.sharing import obstacle_to_sharing, shared_peak_bytes, trials_per_pass
from orchestrator.runs.folder import RunFolder
from orchestrator.training.inputs import Checker
from orchestrator.training.jobs import train_job
from trainers.job import shared_part


@pytest.fixture
def inputs(make_config, tmp_path):
    return lambda *keys, **kind: Checker().check(
        make_config(*keys, **kind), None, RunFolder(tmp_path)
    )


def test_as_many_share_a_pass_as_help_or_as_are_asked_for_and_fit(inputs):
    def together(*keys, length, gib=80, asked=None):
        own = inputs(*keys)
        return trials_per_pass(
            make_plan(own.config, own.shape, Hardware(gib), length), length, asked
        )

    assert [together(length=length) for length in (64, 512, 2048)] == [8, 4, 1]
    assert together(length=2048, asked=12) == 12
    assert together("parallel={engine: fsdp, workers: 2}", length=2048) == 8
    own = inputs()
    three = shared_peak_bytes(make_plan(own.config, own.shape, Hardware(80), 2048), 3) / 2**30
    assert together(length=2048, gib=(1 + 1.05 * three / 0.85) / 0.97, asked=12) == 3


def test_a_cpu_that_one_trial_keeps_busy_shares_no_pass(inputs, tiny_model):
    def together(**sizes):
        own = inputs(f"model.path={tiny_model('llama', **sizes)}")
        return trials_per_pass(
            make_plan(own.config, own.shape, Hardware(16, on_gpu=False), 64), 64, None
        )

    assert (together(), together(hidden_size=512, intermediate_size=1536)) == (8, 1)


@pytest.mark.parametrize(
    ("keys", "kind", "obstacle"),
    [
        (["lora.dropout=0.1", "model.quantize=nf4"], "llama", None),
        ([], "qwen3_moe", None),
        (["lora=null"], "llama", "full fine-tune"),
        (["lora.modules_to_save=lm_head"], "llama", "whole modules"),
        (["train.router=true"], "qwen3_moe", "whole modules"),
        (["lora.dropout=0.1"], "qwen3_moe", "dropout"),
        (["model.dtype=float16"], "llama", "loss scale"),
    ],
)
def test_what_would_change_a_curve_is_not_shared(inputs, keys, kind, obstacle):
    own = inputs(*keys, kind=kind)
    found = obstacle_to_sharing(own.config, own.shape)
    assert obstacle in found if obstacle else found is None


def test_a_model_with_dropout_of_its_own_is_not_shared(inputs, tiny_model):
    own = inputs(f"model.path={tiny_model('llama', attention_dropout=0.1)}")
    assert "dropout" in obstacle_to_sharing(own.config, own.shape)


@pytest.mark.parametrize(
    "key",
    ["train.optimizer=adamw_8bit", "lora.dora=true", "lora.plus_ratio=4", "train.neftune_alpha=5"],
)
def test_a_trial_that_cannot_share_never_joins_the_pass_of_one_that_can(inputs, tmp_path, key):
    plain, other = inputs(), inputs(key)
    assert obstacle_to_sharing(other.config, other.shape)
    parts = [shared_part(train_job(each, RunFolder(tmp_path))) for each in (plain, other)]
    assert parts[0] != parts[1]
