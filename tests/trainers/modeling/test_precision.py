"""In half precision, gradients are summed in float32, and what a model keeps in float32 stays so."""

import json
import math
import shutil
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from orchestrator import InputError
from tests.support.engines import (
    OPTIMIZER,
    SPECS,
    Collectives,
    loaded,
    random_batch,
    summed_loss,
    training,
)
from tests.support.gloo import run_on
from tests.support.tiny import ARCHITECTURES, make_model
from trainers.job import LoraSpec, ModelSpec
from trainers.modeling.loading import load_model, shard_of

CPU, BF16, FP16 = torch.device("cpu"), torch.bfloat16, torch.float16
LORA = LoraSpec(4, 8, ("q_proj", "v_proj"))
slow = partial(pytest.param, marks=pytest.mark.slow)


def summed_gradients(folder, spec, dtype, lora, _worker, ranks):
    """The worst relative error against a float64 sum of what backward gave, and the reductions' dtypes."""
    engine, sums = loaded(folder, spec, dtype, ranks, full=lora is None), {}

    def note(name, gradient):
        sums[name] = sums.get(name, 0) + gradient.double()

    with training(engine, lora) as (optimizer, trained):
        optimizer.set_loss_scale(64.0 if dtype == FP16 else 1.0)
        watched = [name for name in trained if ".v_proj." in name and "lora_A" not in name]
        hooks = {}

        def watch(*_):
            """FSDP2 puts other parameters in place while a layer runs."""
            for name in set(watched) - set(hooks):
                weight = dict(engine.model.named_parameters())[name]
                if not hasattr(weight, "placements"):
                    hooks[name] = weight.register_hook(partial(note, name))

        for layer in engine.model.model.layers:
            layer.self_attn.register_forward_pre_hook(watch)
            layer.register_forward_hook(watch, prepend=True)
        with Collectives() as collectives:
            for turn in range(4):
                batch = random_batch(10 * ranks.rank + turn, 6, ranks.device)
                optimizer.accumulate(batch, summed_loss, last=turn == 3)
        scale = optimizer.loss_scale
        optimizer.step(0.0)
        errors = []
        for name in watched:
            expected = ranks.dp.sum(sums[name]) / ranks.size / scale
            found = optimizer.read(trained[name], "exp_avg").to(expected)
            errors.append(((found - expected).norm() / expected.norm()).item())
    reduced = {
        dtype for name, dtype, _ in collectives.seen if "reduce" in name and dtype.is_floating_point
    }
    return max(errors), reduced


@pytest.mark.parametrize(
    ("engine", "dtype", "lora"),
    [
        *((engine, BF16, None) for engine in SPECS),
        *((engine, FP16, None) for engine in ("zero1", "zero3", "zero2-offload")),
        *((engine, BF16, LORA) for engine in ("fsdp", "zero1", "zero3")),
    ],
    ids=lambda value: "lora" if value is LORA else str(value or "full"),
)
def test_gradients_are_summed_and_reduced_in_float32(tiny_model, engine, dtype, lora):
    """On 3 ranks, since dividing by a power of two rounds nothing."""
    error, reduced = run_on(3, partial(summed_gradients, tiny_model(), SPECS[engine], dtype, lora))
    assert (error < 1e-6, reduced) == (True, {torch.float32})


@pytest.mark.parametrize(
    ("options", "exact"),
    [
        ({"zero_optimization": {"reduce_scatter": True, "overlap_comm": True}}, True),
        ({"zero_optimization": {"contiguous_gradients": False}}, True),
        ({"communication_data_type": "bf16", "data_types": {"grad_accum_dtype": "bf16"}}, False),
    ],
    ids=["overlapped", "scattered", "bf16"],
)
def test_only_a_json_that_asks_for_half_gradients_gets_them(tiny_model, options, exact):
    spec = replace(SPECS["zero2"], deepspeed_options=options)
    error, reduced = run_on(3, partial(summed_gradients, tiny_model(), spec, BF16, None))
    assert (error < 1e-6, reduced) == (exact, {torch.float32 if exact else BF16})


@pytest.mark.parametrize(
    "option", ["torch_autocast: {enabled: true}", "data_types: {buffer_dtype: bf16}"]
)
def test_a_json_that_would_round_float32_parts_is_refused(make_config, option):
    with pytest.raises(InputError, match=r"decide what runs in float32; remove it"):
        make_config(f"parallel={{engine: deepspeed, zero: 2, deepspeed: {{{option}}}}}")


def norms_when_one_rank_skips_a_block(folder, _worker, ranks):
    engine = loaded(folder, SPECS["zero1"], BF16, ranks, full=True)
    if ranks.rank == 1:
        engine.model.model.layers[0].mlp.forward = torch.zeros_like
    with training(engine, None) as (optimizer, _):
        optimizer.accumulate(random_batch(0, 6, ranks.device), summed_loss, last=True)
        return ranks.gather(optimizer.step(0.0))


def test_ranks_clip_alike_when_one_leaves_a_weight_unused(tiny_model):
    """As with an expert of a model's own code that no token of that rank chose."""
    assert len(set(run_on(3, partial(norms_when_one_rank_skips_a_block, tiny_model())))) == 1


def after_an_overflow_on_one_rank(folder, spec, lora, _worker, ranks):
    engine = loaded(folder, spec, FP16, ranks, full=lora is None)
    batch, found = random_batch(ranks.rank, 6, ranks.device), []
    with training(engine, lora) as (optimizer, trained):
        optimizer.set_loss_scale(2.0)
        for weight in (1e9, 1e9, 1):
            before = [optimizer.read(p).clone() for p in trained.values()]
            mine = weight if ranks.rank else 1
            optimizer.accumulate(batch, lambda s, w=mine: w * summed_loss(s), last=True)
            finite = math.isfinite(optimizer.step(OPTIMIZER.lr))
            same = list(map(torch.equal, before, map(optimizer.read, trained.values())))
            found.append((finite, all(same), optimizer.loss_scale))
    return ranks.gather(found)


@pytest.mark.parametrize(("engine", "lora"), [("ddp", LORA), ("fsdp", None)], ids=["ddp", "fsdp"])
def test_an_overflow_skips_the_step_on_all_ranks_and_halves_the_scale_down_to_1(
    tiny_model, engine, lora
):
    found = run_on(2, partial(after_an_overflow_on_one_rank, tiny_model(), SPECS[engine], lora))
    assert found == 2 * [[(False, True, 1), (False, True, 1), (True, False, 1)]]


# Each does some product in float32. The first two also hold weights in it.
FAMILIES = {
    "deepseek_v4": ({}, ("q_b_proj",)),
    "ernie4_5_moe": (
        {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16, "moe_layer_start_index": 0},
        ("q_proj",),
    ),
    "qwen3_5_text": ({}, ("q_proj",)),
}
LENGTH = 132  # V4's heavy compressor takes 128 tokens at a time.


@pytest.fixture(scope="module")
def uneven_model(tmp_path_factory):
    """Its file is float32, and no weight is a round number, as norms are at first."""

    @cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        with pytest.MonkeyPatch.context() as patch:
            if changes := FAMILIES[kind][0]:
                patch.setitem(ARCHITECTURES, kind, changes)
            make_model(folder, kind)
        tensors = load_file(folder / "model.safetensors")
        for tensor in filter(torch.is_floating_point, tensors.values()):
            tensor += 0.02 * torch.randn_like(tensor)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    return make


def plain_model(folder, dtype=BF16):
    """V4 fails as transformers loads it: its float32 norms must give back the model's dtype."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    for module in model.modules():
        is_norm = type(module).__name__ == "DeepseekV4RMSNorm"
        if is_norm or (type(module) is torch.nn.Linear and module.weight.dtype == torch.float32):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
            module.register_forward_hook(lambda _, _inputs, output: output.to(dtype))
    return model


def plain_losses(model, seed=0):
    tokens = random_batch(seed, LENGTH, CPU).input_ids
    logits = model(tokens, use_cache=False).logits[0].float()
    return F.cross_entropy(logits[:-1], tokens[0, 1:], reduction="none"), logits


def outputs_of_each_use(folder, spec, dtype, lora, _worker, ranks):
    """Losses in training and validation, and then the logits of an answering job on the same base."""
    engine, batch = loaded(folder, spec, dtype, ranks, full=not lora), random_batch(0, LENGTH, CPU)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "trainers.modeling.forward.fused_layers", nullcontext
        )  # They round otherwise.
        with training(engine, lora) as (optimizer, _):
            losses = [-optimizer.accumulate(batch, summed_loss, last=True).log_probs.detach()]
            optimizer.step(0.0)
            with torch.no_grad():
                losses.append(-engine.model.eval()(batch).log_probs)
    if lora is None or spec.zero == 3 or spec.name == "fsdp":  # Those do not answer.
        return [each.numpy() for each in losses], None
    with torch.no_grad():
        logits = engine.model(batch.input_ids, use_cache=False).logits[0]
    return [each.numpy() for each in losses], logits.float().numpy()


@pytest.mark.parametrize(
    ("kind", "engine", "dtype", "full"),
    [
        ("deepseek_v4", "ddp", BF16, True),
        ("deepseek_v4", "fsdp", BF16, True),
        ("deepseek_v4", "ddp", BF16, False),
        ("deepseek_v4", "zero2", BF16, False),
        ("deepseek_v4", "zero3-offload", BF16, False),
        *(slow("deepseek_v4", name, BF16, False) for name in ("fsdp", "zero1", "zero3")),
        *(slow("deepseek_v4", name, BF16, True) for name in ("zero1", "zero2", "zero3")),
        slow("deepseek_v4", "zero2", FP16, False),
        ("ernie4_5_moe", "fsdp", BF16, True),
        ("ernie4_5_moe", "zero3", BF16, False),
        ("qwen3_5_text", "ddp", BF16, True),
    ],
    ids=str,
)
def test_every_engine_computes_as_plain_transformers(uneven_model, kind, engine, dtype, full):
    folder = uneven_model(kind)
    # Adapters that begin as no change: on a layer that is fused, and a copy of float32 norms.
    lora = None if full else LoraSpec(4, 8, FAMILIES[kind][1], saved_modules=("input_layernorm",))
    losses, logits = run_on(2, partial(outputs_of_each_use, folder, SPECS[engine], dtype, lora))
    with torch.no_grad():
        expected, expected_logits = plain_losses(plain_model(folder, dtype))
    for found in losses:
        assert found == pytest.approx(expected.numpy(), abs=1e-5)
    assert logits is None or (logits == expected_logits.numpy()).all()


def stepped_twice(folder, spec, _worker, ranks):
    engine = loaded(folder, spec, BF16, ranks, full=True)
    engine.model.gradient_checkpointing_enable(
        {"use_reentrant": False, "determinism_check": "none"}
    )
    engine.model.disable_input_require_grads()
    with training(engine, None) as (optimizer, trained):
        for step in range(2):
            weights = {name: optimizer.read(p).clone().numpy() for name, p in trained.items()}
            batch = random_batch(step, LENGTH, CPU)
            scores = optimizer.accumulate(batch, summed_loss, last=True)
            optimizer.step(OPTIMIZER.lr)
        gradients = {name: optimizer.read(p, "exp_avg").numpy() for name, p in trained.items()}
    return weights, -scores.log_probs.detach().numpy(), gradients


@pytest.mark.parametrize(
    "engine", ["zero3", *map(slow, ["ddp", "fsdp", "zero1", "zero2", "zero3-offload"])]
)
def test_float32_weights_train_and_their_updates_are_not_rounded(uneven_model, engine):
    model = plain_model(folder := uneven_model("deepseek_v4"))
    weights, losses, gradients = run_on(2, partial(stepped_twice, folder, SPECS[engine]))
    name = "model.layers.0.attn_hc.fn"
    moved = (torch.tensor(weights[name]) - model.get_parameter(name)).abs()
    assert moved.max().item() == pytest.approx(OPTIMIZER.lr, rel=1e-3)
    model.load_state_dict({k: torch.tensor(v) for k, v in weights.items()}, strict=False)
    expected, _ = plain_losses(model, seed=1)
    assert losses == pytest.approx(expected.detach().numpy(), abs=1e-5)
    expected.sum().backward()
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.float32 and parameter.grad is not None:
            error = torch.tensor(gradients[name]) - parameter.grad
            assert error.norm() <= 0.1 * parameter.grad.norm() + 1e-4, name


@pytest.mark.parametrize("engine", [slow("fsdp"), "deepspeed"])
def test_a_full_fine_tune_resumes_and_delivers_them_in_float32(
    make_config, train_on_gloo, uneven_model, engine
):
    folder = uneven_model("ernie4_5_moe")
    zero = ["parallel.zero=2"] * (engine == "deepspeed")
    overrides = [f"model.path={folder}", "model.dtype=bfloat16", "lora=null", "train.steps=3"]
    overrides += [f"parallel.engine={engine}", *zero, "parallel.workers=2", "train.router=true"]
    whole = train_on_gloo(make_config(*overrides, "name=whole"))
    train_on_gloo(make_config(*overrides), pause_at=1)
    run = train_on_gloo(make_config(*overrides))
    assert run.curve("loss") == pytest.approx(whole.curve("loss"), abs=1e-6)
    assert run.record["best"]["step"] == 3
    router = plain_model(run.folder / "model").model.layers[0].mlp.gate.weight
    assert (router != router.bfloat16().float()).float().mean() > 0.9


@pytest.mark.parametrize("cut", [None, lambda _, tensor: tensor.detach()], ids=["whole", "cut"])
def test_an_fp8_file_is_loaded_in_the_dtypes_of_a_plain_one(uneven_model, tmp_path, cut):
    """transformers leaves each tensor that it renames as the file has it."""
    folder = shutil.copytree(uneven_model("deepseek_v4"), tmp_path / "model")
    expected = {name: p.dtype for name, p in plain_model(folder).named_parameters()}
    settings = json.loads((folder / "config.json").read_text())
    settings["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (folder / "config.json").write_text(json.dumps(settings))
    model = load_model(ModelSpec(folder), BF16, CPU, cut=cut)
    held = {name: shard_of(p) if cut else p for name, p in model.named_parameters()}
    assert {name: tensor.dtype for name, tensor in held.items()} == expected
