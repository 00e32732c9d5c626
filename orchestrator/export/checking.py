"""Holds an export to the run that it came from, on a few validation rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from orchestrator.errors import RunFailed, first_line
from orchestrator.models.model import Model
from orchestrator.runs.result import Result
from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.conversation import BadRow, Conversation
from orchestrator.templates.renderer import ANSWERED, ASKED, INSTRUCTED
from trainers.batching.tokens import TokenFile, TokenSequence
from trainers.generation.streaming import Streamer
from trainers.job import ModelSpec
from trainers.modeling.loading import compute_dtype

ROWS, MOST_TOKENS, MOST_SCORED = 3, 1024, 24
PROMPTS = ([ASKED], [INSTRUCTED, ASKED, ANSWERED, ASKED])
# The mean difference in a log-probability that rounding alone may make.
FLOAT32_NOISE, HALF_NOISE = 1e-3, 0.05
ROOM = 1.3


class Disagreement(RunFailed):
    def __init__(self, how: str) -> None:
        super().__init__(f"The export does not agree with the run, so it was not kept: {how}")


@dataclass(frozen=True)
class Probe:
    """A row, some places in its answer, and the tokens that the run finds likeliest there."""

    tokens: np.ndarray
    places: np.ndarray
    likeliest: np.ndarray


@dataclass(frozen=True)
class Expectation:
    probes: list[Probe]
    log_probs: np.ndarray
    trained: float
    """The mean difference from the base's; 0 for a full fine-tune."""
    noise: float

    def hold(self, log_probs_of: Callable[[Probe], np.ndarray], noise: float) -> str:
        """Gives what to tell the user."""
        found = np.concatenate(list(map(log_probs_of, self.probes)))
        difference = float(np.abs(found - self.log_probs).mean())
        told = (
            f"on {len(self.probes)} validation rows, a log-probability differs by {difference:.2g}"
        )
        told += f", where training changed it by {self.trained:.2g}." if self.trained else "."
        if not difference <= max(self.noise, noise, self.trained / 2):
            raise Disagreement(f"{told} If you asked for few bits, ask for more.")
        return f"Checked against the run: {told}"


def trained_prompts(template: ChatTemplate) -> list[tuple[list[Any], list[int]]]:
    """Some turns, each with the tokens that the run makes of them."""
    found = []
    for turns in PROMPTS if template.text else ():
        try:
            found.append((turns, template.test_sequence(Conversation(turns)).prompt().tolist()))
        except BadRow:  # Such as for a system turn.
            continue
    return found


def check_prompts(folder: Path, template: ChatTemplate, *, own_code: bool) -> None:
    """With transformers alone, as a server would."""
    from transformers import AutoTokenizer, GenerationConfig

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=own_code)
    for turns, tokens in trained_prompts(template):
        if tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"] != tokens:
            raise Disagreement("its tokenizer and template make other tokens of a prompt.")
    stops = GenerationConfig.from_pretrained(folder).eos_token_id
    if not set(template.stop_tokens) <= set(np.atleast_1d(stops).tolist()):
        raise Disagreement("its generation_config.json lacks a stop token.")


def device_for(model: Model) -> torch.device | None:
    """One that holds the whole model, unpacked."""
    parameters = ROOM * model.skeleton.num_parameters()
    if torch.cuda.is_available() and 2 * parameters < torch.cuda.mem_get_info()[0]:
        return torch.device("cuda")
    return torch.device("cpu") if 4 * parameters < psutil.virtual_memory().available else None


def expectation_of(result: Result, base: Model, device: torch.device) -> Expectation | None:
    """None if the run has no rows for it."""
    if not (rows := _rows(result.folder.tokens("validation"))):
        return None
    spec = replace(base.spec, dtype="auto")
    whole = ModelSpec(result.weights, trust_remote_code=spec.trust_remote_code)
    run = (
        Streamer(None, whole, [device]) if result.full else Streamer(spec, result.weights, [device])
    )
    probes, own = [], []
    for row in rows:
        places = np.flatnonzero(row.labelled)[:MOST_SCORED] - 1
        tokens = row.input_ids[: places[-1] + 1]
        best = _log_probs(run.model(tuned=True), tokens, places).max(1)
        probes.append(Probe(tokens, places, best.indices.numpy()))
        own.append(best.values.numpy())
    log_probs, trained = np.concatenate(own), 0.0
    if not result.full:
        before = np.concatenate([log_probs_in(run.model(tuned=False), probe) for probe in probes])
        trained = float(np.abs(before - log_probs).mean())
    exact = compute_dtype("auto", device) == torch.float32
    return Expectation(probes, log_probs, trained, FLOAT32_NOISE if exact else HALF_NOISE)


def stock_model(
    folder: Path, base: Model, loader: str, device: torch.device, *, whole: bool
) -> Any:
    """The export, as its model card loads it. A quantized base is ours, as in training."""
    import transformers
    from peft import PeftModel

    from trainers.modeling.adapter import read_spec
    from trainers.modeling.loading import load_model
    from trainers.storage.model_files import folder_with_weights

    dtype, spec = compute_dtype("auto", device), base.spec
    try:
        if whole:
            return load_model(
                ModelSpec(folder, trust_remote_code=spec.trust_remote_code), dtype, device
            )
        if spec.quantize or base.quantization:
            unquantized = read_spec(folder).saved_modules if spec.quantize else ()
            model = load_model(spec, dtype, device, unquantized=unquantized, packs=False)
        else:
            model = getattr(transformers, loader).from_pretrained(
                folder_with_weights(spec),
                dtype=dtype,
                device_map={"": device},
                trust_remote_code=spec.trust_remote_code,
            )
        return PeftModel.from_pretrained(model, folder)
    except Exception as error:  # Each library refuses in a way of its own.
        raise Disagreement(f"it does not load: {first_line(error)}") from error


def log_probs_in(model: Any, probe: Probe) -> np.ndarray:
    found = _log_probs(model, probe.tokens, probe.places).numpy()
    return np.asarray(found[np.arange(len(found)), probe.likeliest])


@torch.no_grad()
def _log_probs(model: Any, tokens: np.ndarray, places: np.ndarray) -> torch.Tensor:
    ids = torch.tensor(tokens[None], dtype=torch.long, device=model.device)
    logits: torch.Tensor = model.eval()(input_ids=ids, use_cache=False).logits[0, places.tolist()]
    return logits.float().log_softmax(1).cpu()


def _rows(path: Path) -> list[TokenSequence]:
    """The shortest; of a long one, its end."""
    try:
        file = TokenFile(path)
    except (OSError, ValueError):
        return []
    rows = (file.sequence(index) for index in np.argsort(file.lengths, kind="stable")[:ROWS])
    starts = ((row, max(0, len(row.prompt()) - MOST_TOKENS)) for row in rows)
    return [TokenSequence(row.input_ids[n:], row.labelled[n:]) for row, n in starts]
