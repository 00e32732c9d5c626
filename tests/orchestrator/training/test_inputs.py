"""What is refused before a worker starts."""

import pytest

from orchestrator import InputError


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora.targets=qproj", "lora.targets: 'qproj' matches nothing.*Did you mean 'q_proj'"),
        ("lora.targets=experts", "'experts' matches nothing"),
        ("lora.modules_to_save=head", "lora.modules_to_save: .*Did you mean 'lm_head'"),
        ("train.router=true", "has no routers"),
        ("model.path=./nowhere", "is not a folder"),
        ("model.path=no-such/model", "could not be downloaded"),
        ("data.validation=nowhere.jsonl", "data.validation: .*no such file"),
        ("blind_test.scorer=nowhere.py:f", "cannot be imported"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(
    make_config, train_on_gloo, data_files, override, message
):
    config = make_config(f"data.test={data_files['test']}", override)
    with pytest.raises(InputError, match=message):
        train_on_gloo(config)
    assert not config.output.exists()
