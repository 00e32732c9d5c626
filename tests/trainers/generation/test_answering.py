"""Answering on gloo, whole and in pipelines, against stock greedy decoding."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.answering import (
    NEW_TOKENS,
    STOPS,
    answer_job,
    answers_on,
    random_prompts,
    stock_answers,
    write_adapter,
    write_prompts,
)
from tests.support.gloo import run_on
from tests.support.plain import load_base
from tests.support.tiny import SIZES, make_model
from trainers.generation.decoding import Decoder
from trainers.generation.prompt_prefix import PromptPrefix
from trainers.generation.streaming import Streamer
from trainers.job import EngineSpec, ModelSpec

CPU = torch.device("cpu")
# Past the tiny models' windows, and several chunks long.
PROMPTS = random_prompts(3, 41, 17, 38, 1, 20, 33, shared=9)


@pytest.fixture
def prompts(tmp_path):
    return write_prompts(tmp_path / "prompts.arrow", PROMPTS)


@pytest.mark.parametrize(
    ("kind", "adapter", "workers", "stages"),
    [
        ("llama", {"saved": ("embed_tokens", "lm_head")}, 4, (1, 1)),
        ("qwen3", {"saved": ("lm_head",)}, 3, (1, 1)),  # Tied; and the third rank has no part.
        ("qwen3_moe", {"targets": ("all-linear", "experts")}, 3, (1, 1, 1)),
        ("qwen3_5_moe", {"targets": ("q_proj",)}, 2, (1, 1)),  # The first rank has no target.
        ("qwen3_5_text", {}, 2, ()),
        ("gemma2", {}, 2, (1, 1)),
        ("gpt2", {}, 2, (1, 1)),
        ("deepseek_v4", {"targets": ("all-linear", "experts")}, 2, (1, 1)),
    ],
)
def test_answers_equal_stock_decoding_of_each_prompt_alone(
    tiny_model, tmp_path, prompts, kind, adapter, workers, stages
):
    base = tiny_model(kind, num_hidden_layers=sum(stages) or 2)
    folders = (write_adapter(tmp_path / "adapter", base, **adapter), None)
    expected = [stock_answers(base, folder, PROMPTS) for folder in folders]
    assert expected[0] != expected[1]
    assert {cut_off for answers in expected for _, cut_off in answers} == {True, False}
    jobs = [answer_job(base, folder, prompts, stages) for folder in folders]
    assert [answers_on(workers, job) for job in jobs] == expected


@pytest.mark.parametrize("offload", [None, "cpu", "nvme"])
def test_a_quantized_pipeline_answers_as_stock_qlora(tiny_model, tmp_path, prompts, offload):
    base = tiny_model()
    adapter = write_adapter(tmp_path / "adapter", base, saved=("lm_head",))
    engine = EngineSpec(
        "pipeline", stages=(1, 1), offload_parameters=offload, nvme_path=tmp_path / "nvme"
    )
    job = answer_job(base, adapter, prompts, quantize="nf4", engine=engine)
    assert answers_on(2, job) == stock_answers(base, adapter, PROMPTS, nf4=True)
    assert not list(tmp_path.glob("nvme/*"))


@pytest.mark.parametrize("kind", ["qwen3", "deepseek_v4"])
def test_in_half_precision_a_pipeline_answers_as_one_rank_does(tiny_model, tmp_path, kind):
    base = tiny_model(kind)
    adapter = write_adapter(tmp_path / "adapter", base, saved=("lm_head",))
    job = answer_job(base, adapter, write_prompts(tmp_path / "one.arrow", PROMPTS[:1]))
    job = replace(job, model=ModelSpec(base, dtype="bfloat16"), stop_tokens=(0,))
    stages = EngineSpec("pipeline", stages=(1, 1))
    [whole] = answers_on(2, job)
    assert len(whole[0]) == NEW_TOKENS and answers_on(2, replace(job, engine=stages)) == [whole]


def held_after(job, worker, ranks):
    worker.run(job, lambda _: None)
    return ranks.gather(
        sum(p.numel() for p in worker._base.engine.model.parameters() if not p.is_meta)
    )


def test_a_rank_holds_only_its_own_layers(tiny_model, prompts):
    base = tiny_model(num_hidden_layers=5)
    model = load_base(base)
    layer, table = (
        sum(map(torch.numel, m.parameters())) for m in (model.model.layers[0], model.lm_head)
    )
    outside = table + SIZES["hidden_size"]
    held = run_on(3, partial(held_after, answer_job(base, None, prompts, (3, 2))))
    assert held == [3 * layer + outside, 2 * layer + outside + table, 0]


class SentBytes(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "c10d" in function.namespace and "recv" not in function.name():
            self.total += sum(t.nbytes for t in tree_leaves(args) if isinstance(t, torch.Tensor))
        return function(*args, **(kwargs or {}))


def sent_by(job, worker, ranks):
    with SentBytes() as sent:
        worker.run(job, lambda _: None)
    return sum(ranks.gather(sent.total))


def test_a_new_token_moves_its_hidden_state_and_no_weights(tiny_model, prompts):
    job = answer_job(tiny_model(), None, prompts, (1, 1), batch=7, stop_tokens=(0,))
    few, many = (run_on(2, partial(sent_by, replace(job, max_new_tokens=n))) for n in (2, 6))
    states = len(PROMPTS) * SIZES["hidden_size"] * 4
    assert states < (many - few) / 4 < states + 400


@pytest.mark.parametrize(("kind", "shares"), [("llama", True), ("gpt2", True), ("mistral", False)])
def test_a_shared_prefix_is_computed_once_where_padding_can_follow_it(tiny_model, kind, shares):
    decoder = Decoder(load_base(tiny_model(kind)), torch.float32, CPU, 16)
    assert PromptPrefix(PROMPTS, NEW_TOKENS, decoder).length == 9 * shares


def test_long_prompts_do_not_rescale_the_positions_of_short_ones(tmp_path, prompts):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 36}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "factor": 2.0}
    base = make_model(tmp_path / "model", "llama", rope_parameters=rope)
    job = answer_job(base, None, prompts, batch=4)
    assert answers_on(2, job) == stock_answers(base, None, PROMPTS)


@pytest.mark.parametrize("kind", ["qwen3", "deepseek_v4"])
def test_chat_spreads_layers_over_devices(tiny_model, tmp_path, kind):
    base = tiny_model(kind)
    adapter = write_adapter(tmp_path / "adapter", base, saved=("lm_head",))
    talker = Streamer(ModelSpec(base), adapter, [CPU] * 3, (1, 1))
    for tuned in (True, False, True):
        tokens = []
        ended = talker.answer(PROMPTS[1], STOPS, NEW_TOKENS, tokens.append, tuned=tuned)
        assert [(tokens, not ended)] == stock_answers(base, tuned and adapter, PROMPTS[1:2])


def cudnn_allowed_in(decode):
    allowed = set()

    def note(*_):
        allowed.add(torch.backends.cuda.cudnn_sdp_enabled())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        decode()
    return allowed, torch.backends.cuda.cudnn_sdp_enabled()


def cudnn_allowed_in_job(job, worker, _ranks):
    return cudnn_allowed_in(lambda: worker.run(job, lambda _: None))


def test_cudnn_attention_is_off_in_every_pass_of_decoding_and_only_there(tiny_model, prompts):
    base = tiny_model()
    blind_test = run_on(2, partial(cudnn_allowed_in_job, answer_job(base, None, prompts)))
    talker = Streamer(None, ModelSpec(base), [CPU])
    chat = cudnn_allowed_in(lambda: talker.answer([5, 6], STOPS, 2, [].append, tuned=True))
    assert blind_test == chat == ({False}, True)
