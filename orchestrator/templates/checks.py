"""What can go wrong between a model and its chat template, whatever the data."""

import difflib
import re
import shlex
from pathlib import Path

import numpy as np

from orchestrator.config.schema import Config
from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.renderer import ASKED
from trainers.storage.model_files import weight_files

HEADS = ("lm_head", "embed_out", "head", "output")
EMBEDDINGS = ("embed_tokens", "wte", "embed", "word_embeddings", "tok_embeddings")
SAMPLED_ROWS = 512
SAME_NAME = 0.85
# Both are shares of a typical row's distance from the mean row. From the nearest other special
# token, SmolLM2-135M's <|im_end|> lies 0.02 in the base model, and 0.2 once it is instruction-tuned.
NEAR_ZERO, NEAR_OTHER = 0.02, 0.07


def template_warnings(template: ChatTemplate) -> list[str]:
    if not template.turns:
        return []
    bos, ending = template.tokenizer.bos_token, template.turns.ending
    name, warnings = template.decode([ending.token]), []
    if not ending.closing.startswith(ending.trained):
        warnings.append(
            f"The chat template ends an answer with no special token, so {name} is added to each "
            "and trained."
        )
    if bos and template.turns.own.prompt([ASKED]).startswith(bos * 2):
        warnings.append(
            f"The chat template begins with {bos} twice; models are trained on one. "
            "Mend a copy of it, and name that in model.template."
        )
    return warnings


def misread_arguments(template: ChatTemplate) -> list[str]:
    """A template passes over a name that it does not know, and takes any text for true."""
    words, reasons = set(re.findall(r"\w+", template.text)), []
    for name, value in template.arguments.items():
        key = f"model.template_args.{name}"
        if name not in words:
            near = difflib.get_close_matches(name, words, 1, SAME_NAME)
            reasons += [f"{key}: the chat template has no such variable. Write {n}." for n in near]
        elif isinstance(value, str) and (word := value.strip(",; ").lower()) in ("true", "false"):
            reasons.append(f"{key}: {value!r} is text. Write {word}, with no quotes or comma.")
        elif type(value) is int and re.search(rf"\b{name} is (not )?(true|false)", template.text):
            reasons.append(f"{key}: the chat template wants true or false, not {value}.")
    return reasons


def endless_answers(template: ChatTemplate, folder: Path, config: Config) -> str | None:
    """Why the adapter could not learn to end its answers, if it could not."""
    if not (template.turns and config.lora and config.model.check_end_of_turn):
        return None
    if any(module.rpartition(".")[2] in HEADS for module in config.lora.modules_to_save):
        return None
    tokenizer, token = template.tokenizer, template.turns.ending.token
    name = template.decode([token])
    if name in config.model.special_tokens:
        return None
    untrained = _looks_untrained(folder, token, list(tokenizer.added_tokens_decoder))
    # Some instruction-tuned models leave their own template's token out of their stops.
    vouched_for = untrained is False and not config.model.template
    if untrained:
        cause = f"The model's weights show that its end-of-turn token {name} was never trained."
    elif token not in template.model_stops and not vouched_for:
        cause = (
            f"The end-of-turn token {name} is none of the model's own stop tokens: in a base model "
            "it was never trained."
        )
    else:
        return None
    other = f"name a model.template that ends turns with {tokenizer.eos_token}, or "
    return (
        f"{cause} LoRA does not reach the output layer, so answers would never end. Set "
        f"{shlex.quote(f'model.special_tokens={name}')} to train that token's rows, or "
        f"'lora.modules_to_save=[embed_tokens, lm_head]' to train all, or {other * (name != tokenizer.eos_token)}"
        "take the instruction-tuned model. If this one does write that token, set "
        "model.check_end_of_turn=false."
    )


def _looks_untrained(folder: Path, token: int, special: list[int]) -> bool | None:
    """Tokens that training never met stay at zero, or are all pushed the same way in the head."""
    tokens = [token, *(other for other in special[-SAMPLED_ROWS:] if other != token)]
    if (rows := _head_rows(folder, tokens)) is None:
        return None
    own, others, ordinary = rows
    mean = ordinary.mean(axis=0)
    spread = np.median(np.linalg.norm(ordinary - mean, axis=1))
    nearest = np.linalg.norm(np.vstack([others, mean]) - own, axis=1).min()
    return bool(np.linalg.norm(own) < NEAR_ZERO * spread or nearest < NEAR_OTHER * spread)


def _head_rows(folder: Path, tokens: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """The first token's row, the others' rows, and rows from all over the vocabulary."""
    import torch
    from safetensors import SafetensorError, safe_open

    try:
        places: dict[str, Path] = {}
        for path in weight_files(folder):
            with safe_open(path, "pt") as file:
                places |= dict.fromkeys(file.keys(), path)
        # A tied head is stored as the embeddings.
        names = [
            name
            for module in (*HEADS, *EMBEDDINGS)
            for name in sorted(places, key=len)
            if f".{name}".endswith(f".{module}.weight") and not any(map(str.isdigit, name))
        ]
        if not names:
            return None
        with safe_open(places[names[0]], "pt") as file:
            table = file.get_slice(names[0])
            size = table.get_shape()[0]
            if tokens[0] >= size or table.get_dtype() not in ("F32", "F16", "BF16"):
                return None
            tokens = [token for token in tokens if token < size]
            wanted = [*tokens, *range(0, size, max(1, size // SAMPLED_ROWS))]
            rows = torch.cat([table[row : row + 1] for row in wanted]).float().numpy()
    except (OSError, ValueError, KeyError, SafetensorError):
        return None  # Not downloaded yet; and loading says what is wrong with a damaged file.
    return rows[0], rows[1 : len(tokens)], rows[len(tokens) :]
