"""Random adapters and prompts for answering jobs, and what stock transformers and PEFT answer."""

import numpy as np
import pyarrow as pa
import torch
from peft import PeftModel
from safetensors.torch import save_file

from tests.support.gloo import run_on
from tests.support.plain import load_base
from trainers.batching.tokens import SCHEMA
from trainers.events import Answered
from trainers.job import AnswerJob, EngineSpec, LoraSpec, ModelSpec
from trainers.modeling.adapter import WEIGHTS_FILE, Adapter
from trainers.modeling.module_map import map_modules
from trainers.modeling.targets import resolve_targets

NEW_TOKENS = 6
# So many that some answers of a random model end early, and that most prompts hold one.
STOPS = tuple(range(2, 331, 12))


def random_prompts(*lengths, shared=0):
    chance = np.random.default_rng(0)
    prefix = chance.integers(3, 331, shared)
    return [np.r_[prefix, chance.integers(3, 331, length)] for length in lengths]


def write_prompts(path, prompts):
    rows = [
        {"row": row, "file": 0, "line": row, "input_ids": prompt, "labelled": [0] * len(prompt)}
        | {"scored_length": 0, "labelled_count": 0}
        for row, prompt in enumerate(prompts)
    ]
    with pa.ipc.new_file(str(path), SCHEMA) as file:
        file.write_table(pa.Table.from_pylist(rows, SCHEMA))
    return path


def write_adapter(folder, base, targets=("all-linear",), saved=()):
    model = load_base(base)
    modules, experts = resolve_targets(model, map_modules(model), list(targets), saved)
    spec = LoraSpec(4, 8, modules, experts, saved)
    adapter = Adapter(model, spec, 0, torch.device("cpu"), torch.Tensor.detach)
    adapter.write_config(folder, ModelSpec(base))
    noisy = {name: p.detach() + 0.1 * torch.randn_like(p) for name, p in adapter.parameters.items()}
    save_file(noisy | adapter.buffers, folder / WEIGHTS_FILE)
    return folder


def stock_answers(base, adapter, prompts, nf4=False):
    """One prompt at a time; each answer with whether it was cut off."""
    model = load_base(base, nf4)
    model = PeftModel.from_pretrained(model, adapter).eval() if adapter else model
    answers = []
    for prompt in prompts:
        ids = torch.tensor(prompt)[None]
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": list(STOPS)}
        output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        tokens = output[0, len(prompt) :].tolist()
        answers.append((tokens[:-1], False) if tokens[-1] in STOPS else (tokens, True))
    return answers


def answer_job(base, adapter, prompts, stages=(), quantize=None, **options):
    """`prompts` is their file."""
    settings = {
        "engine": EngineSpec("pipeline", stages=stages) if stages else EngineSpec(),
        "stop_tokens": STOPS,
        "max_new_tokens": NEW_TOKENS,
        "batch": 3,
        "prefill_tokens": 32,
    }
    model = ModelSpec(base, dtype="float32", quantize=quantize)
    return AnswerJob(model=model, adapter=adapter, prompts=prompts, **settings | options)


def answers_on(workers, job):
    events = []
    run_on(workers, job, events.append)
    answers = [a for event in events if isinstance(event, Answered) for a in event.answers]
    return [(a.tokens, a.cut_off) for a in sorted(answers, key=lambda answer: answer.row)]
