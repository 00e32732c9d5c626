"""ms-swift's real Megatron trainer on gloo: every layout gives one rank's curve."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from orchestrator import InputError
from orchestrator.planning.megatron.rules import ARCHITECTURES
from orchestrator.planning.megatron.software import core_version
from tests.support import pairs, plain
from tests.support.gloo import end_groups, run_on
from tests.support.runs import assert_same_curves
from tests.support.tiny import make_model

pytest.importorskip("swift")
FULL = ["lora=null", "train.eps=1e-6", "train.weight_decay=0.1"]
_one_rank = {}


@pytest.fixture(scope="module", autouse=True)
def _free_the_memory():
    yield
    end_groups()


@pytest.fixture
def megatron(make_config, tiny_model):
    """The models have large enough weights that the gradient is clipped."""

    def make(layout, *overrides, kind="qwen3_moe", layers=2):
        model = tiny_model(kind, num_hidden_layers=layers)
        return make_config(
            f"model.path={model}", f"parallel={{engine: megatron, {layout}}}", *overrides
        )

    return make


@pytest.fixture
def one_rank(megatron, train_on_gloo):
    def curves(layers=2):
        if layers not in _one_rank:
            config = megatron("workers: 1", "name=one", layers=layers)
            _one_rank[layers] = train_on_gloo(config).curves
        assert max(_one_rank[layers]["grad_norm"]) > 1
        return _one_rank[layers]

    return curves


@pytest.mark.parametrize(
    ("layout", "layers", "overrides"),
    [
        ("ep: 2, workers: 4", 2, ["train.micro_batch=1", "train.recompute=true"]),
        ("ep: 2, megatron: {attention_backend: unfused}", 2, []),
        ("tp: 2, pp: 2, ep: 2", 2, ["train.recompute=true"]),
        ("pp: 2, layout: 'Et*3|tL'", 4, []),
        ("pp: 2, interleave: 2", 4, []),
        pytest.param(
            "tp: 2",
            2,
            [],
            marks=pytest.mark.skipif(
                core_version() < (0, 19), reason="refused before megatron-core 0.19"
            ),
        ),
    ],
)
def test_lora_from_a_fresh_start(megatron, one_rank, train_on_gloo, layout, layers, overrides):
    run = train_on_gloo(config := megatron(layout, *overrides, layers=layers))
    assert_same_curves(run.curves, one_rank(layers))
    assert run.curve("val_samples") == [7, 7, 7]
    rows = plain.encoded(config.model.path, config.data.validation[0])
    base = plain.load_base(config.model.path)
    assert run.curve("val_loss")[0] == pytest.approx(plain.mean_loss(base, rows).item(), abs=1e-4)
    plain.assert_delivers_its_best(run)


def test_lora_resumes_under_other_layouts(megatron, one_rank, train_on_gloo):
    for layout, pause_at in [("tp: 2, ep: 2", 2), ("pp: 2, ep: 2", 4), ("tp: 2, ep: 2", None)]:
        run = train_on_gloo(megatron(layout), pause_at=pause_at)
    assert [attempt["from_step"] for attempt in run.record["attempts"]] == [0, 2, 4]
    assert_same_curves(run.curves, one_rank())
    assert {path.suffix for path in (run.folder / "checkpoints").rglob("*.*")} == {
        ".json",
        ".safetensors",
    }
    plain.assert_delivers_its_best(run)


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        (
            "qwen3_moe",
            "pp: 2, ep: 2",
            "workers: 2, megatron: {overlap_grad_reduce: true, overlap_param_gather: true}",
        ),
        ("qwen3_moe", "tp: 2, ep: 2", "tp: 2, ep: 4"),
        ("qwen3_moe", "tp: 2, ep: 2, etp: 2", "tp: 2, ep: 2, etp: 2"),
        ("qwen3", "tp: 2", "tp: 2, pp: 2"),
    ],
)
def test_full_fine_tuning_equals_the_plain_loop_across_a_resume(
    megatron, train_on_gloo, kind, before, after
):
    train_on_gloo(megatron(before, *FULL, kind=kind), pause_at=2)
    run = train_on_gloo(config := megatron(after, *FULL, kind=kind))
    assert_same_curves(run.curves, plain.train(config, None, frozen=("mlp.gate.weight",)))
    plain.assert_delivers_its_best(run)


def test_lora_equals_the_plain_loop_where_their_shapes_agree(megatron, train_on_gloo):
    """o_proj and down_proj are fused with nothing, so PEFT can start from Megatron's first values."""
    config = megatron("tp: 2, pp: 2", "lora.targets=[o_proj, down_proj]", kind="llama")
    start = train_on_gloo(config, pause_at=0).folder / "adapter"
    expected = plain.train(config, None, start=start)
    run = train_on_gloo(config)
    assert_same_curves(run.curves, expected)
    assert run.record["setup"]["lora_modules"] == {"o_proj": 2, "down_proj": 2}


def test_dpo_that_is_interrupted_has_the_papers_curve(megatron, train_on_gloo, pair_data):
    keys = [*pair_data, "train.objective=dpo", "lora=null", "train.eps=1e-6"]
    config = megatron("pp: 2, workers: 4", *keys, kind="llama")
    train_on_gloo(config, pause_at=2)
    assert_same_curves(train_on_gloo(config).curves, pairs.plain_curves(config))


def test_a_second_stage_starts_from_its_adapter_in_another_layout(megatron, train_on_gloo):
    first = train_on_gloo(megatron("ep: 2", "train.steps=3", "name=first"))
    config = megatron(
        "tp: 2, ep: 2, pp: 2",
        "train.eval_every=1",
        "train.lr=1e-9",
        f"model.adapter={first.folder}",
    )
    # After the steps too, which copy the optimizer's weights over the model's.
    losses = train_on_gloo(config, pause_at=2).curve("val_loss")
    assert losses == pytest.approx([first.record["best"]["val_loss"]] * 3, abs=1e-5)


def test_token_accuracy_is_counted_over_a_split_vocabulary(megatron, make_config, train_on_gloo):
    config = megatron("tp: 2", *FULL, "train.lr=2e-2", kind="qwen3")
    ours = train_on_gloo(config).curve("val_token_accuracy")
    other = make_config(*FULL, "train.lr=2e-2", f"model.path={config.model.path}", "name=ddp")
    assert ours == pytest.approx(train_on_gloo(other).curve("val_token_accuracy"))
    assert ours[-1] > 0.05


def test_shared_experts_reach_stock_peft(megatron, train_on_gloo):
    run = train_on_gloo(megatron("ep: 2", "train.steps=3", kind="qwen2_moe"))
    assert {"gate_proj", "experts.gate_up_proj"} <= set(run.record["setup"]["lora_modules"])
    assert run.record["best"]["step"] > 0
    plain.assert_delivers_its_best(run)


def test_multi_token_prediction(megatron, train_on_gloo, tmp_path):
    folder = make_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=3)
    with pytest.raises(InputError, match="weight index holds 0 MTP layers"):
        train_on_gloo(megatron("mtp: 1", f"model.path={folder}"))
    weights = load_file(folder / "model.safetensors")
    extra = {name: torch.ones(32) for name in ("enorm", "hnorm", "shared_head.norm")}
    extra["eh_proj"] = torch.linspace(-0.1, 0.1, 32 * 64).reshape(32, 64)
    save_file(
        weights | {f"model.layers.2.{name}.weight": w for name, w in extra.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**settings, "num_hidden_layers": 2}))

    common = [f"model.path={folder}", "train.micro_batch=1"]
    alone = train_on_gloo(megatron("mtp: 1", *common, "name=alone"))
    run = train_on_gloo(megatron("mtp: 1, pp: 2, layout: Et|tmL", *common))
    assert_same_curves(run.curves, alone.curves)
    assert run.curve("grad_norm") != pytest.approx(
        train_on_gloo(megatron("mtp: 0", *common, "name=off")).curve("grad_norm"), abs=1e-4
    )
    plain.assert_delivers_its_best(run)


def test_early_stopping_and_a_change_of_engine(megatron, make_config, train_on_gloo):
    overfits = ["train.lr=0.1", "train.steps=40", "train.eval_every=1", "train.patience=2"]
    run = train_on_gloo(config := megatron("ep: 2", *overfits))
    assert (run.record["ending"], run.record["best"]["step"]) == (
        "early_stopped",
        run.record["last_step"] - 2,
    )
    plain.assert_delivers_its_best(run)
    with pytest.raises(InputError, match=r"parallel\.engine \(megatron, now ddp"):
        train_on_gloo(make_config(*overfits, f"model.path={config.model.path}"))
    with pytest.raises(InputError, match=r"change: parallel\.megatron\.moe_z_loss_coeff \([^;]*$"):
        train_on_gloo(
            megatron("megatron: {moe_z_loss_coeff: 1, moe_permute_fusion: true}", *overfits)
        )


def _known_to_the_bridge(_worker, _ranks):
    from trainers.megatron.training import prepare_imports

    prepare_imports(on_gpu=False)
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

    from trainers.megatron.host import swift_model_type

    assert set(ARCHITECTURES) <= set(CONFIG_MAPPING.keys())
    return [
        kind
        for kind in ARCHITECTURES
        if swift_model_type({"model_type": kind, "architectures": [CLASSES[kind]]})
    ]


def test_our_list_of_architectures_is_in_the_bridges_registry():
    assert run_on(1, _known_to_the_bridge, megatron=True) == list(ARCHITECTURES)
