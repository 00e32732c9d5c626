import pytest
import yaml

from orchestrator import InputError

JOB = {
    "base_model": "acme/base",
    "datasets": [{"path": "data/chats.jsonl", "type": "chat_template"}],
    "adapter": "lora",
    "learning_rate": 2e-4,
    "val_set_size": 0.1,
}


@pytest.fixture
def axolotl(imported):
    return lambda workers=None, **keys: imported(yaml.safe_dump(JOB | keys), workers=workers)


def test_its_defaults_are_written_out(axolotl, project):
    config = (outcome := axolotl()).config
    assert config.data.train == [project / "data/chats.jsonl"]
    assert (config.train.epochs, config.train.global_batch, config.train.warmup) == (1, 1, 0.03)
    assert (config.data.max_length, config.data.overlong) == (512, "drop")
    assert (config.lora.targets, outcome.lost) == (["q_proj", "v_proj"], "")


def test_the_everyday_keys_are_carried(axolotl):
    outcome = axolotl(
        peft_use_dora=True,
        loraplus_lr_ratio=16,
        neftune_noise_alpha=5,
        train_on_inputs=True,
        optimizer="adamw_bnb_8bit",
        tokens=["<route>"],
        cosine_min_lr_ratio=0.1,
        evals_per_epoch=1,
        overrides_of_model_config={"rope_scaling": {"type": "linear", "factor": 2}},
        wandb_project="faults",
        wandb_mode="offline",
    )
    config, train = outcome.config, outcome.config.train
    assert (config.lora.dora, config.lora.plus_ratio, train.neftune_alpha) == (True, 16, 5)
    assert (train.on_prompts, train.optimizer, train.min_lr_ratio) == (True, "adamw_8bit", 0.1)
    assert (config.model.special_tokens, config.model.rope_scaling.factor) == (["<route>"], 2)
    assert (config.tracking.wandb, config.tracking.project) == ("offline", "faults")
    assert (train.eval_every, outcome.lost) == ("epoch", "")


def test_workers_that_share_a_row_do_not_multiply_the_batch(axolotl):
    keys = {"micro_batch_size": 2, "gradient_accumulation_steps": 3, "context_parallel_size": 4}
    config = axolotl(8, **keys).config
    assert (config.train.global_batch, config.parallel.engine, config.parallel.cp) == (
        12,
        "fsdp",
        4,
    )


def test_a_hub_dataset_of_alpaca_rows(axolotl):
    config = axolotl(
        datasets=[{"path": "acme/rows", "type": "alpaca", "split": "train[:20%]"}]
    ).config
    (source,) = config.data.train
    assert (source.hub, source.sample, config.model.template) == ("acme/rows", 0.2, "alpaca")


def test_what_is_lost_is_named_with_its_cause(axolotl):
    keys = {"special_tokens": {"eos_token": "</s>"}, "sample_packing": True, "hf_token": "hunter2"}
    outcome = axolotl(**keys)
    assert "eos_token: the tokenizer" in outcome.lost and "counts a batch in rows" in outcome.lost
    assert "hf_token: a secret" in outcome.lost and "hunter2" not in outcome.report


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ({"rl": "grpo"}, "rl is grpo"),
        ({"processor_type": "AutoProcessor"}, "text only"),
        ({"datasets": [{"path": "acme/rows", "type": "jeopardy"}]}, "a prompt strategy"),
        ({"datasets": "acme/rows"}, "should list the datasets"),
    ],
)
def test_other_work_is_refused(axolotl, keys, told):
    with pytest.raises(InputError, match=told):
        axolotl(**keys)
