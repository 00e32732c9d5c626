"""Real chat templates, on tiny tokenizers that have their special tokens; and conversations."""

import json
import re
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from orchestrator.data.layout import Layout
from orchestrator.data.schemas.conversations import conversation_of
from orchestrator.data.values import parse_json
from orchestrator.templates.chat_template import ChatTemplate

TRL_TEMPLATES = Path(sys.prefix) / "trl-templates" / "trl" / "chat_templates"
SPECIAL = re.compile(
    r"<[|｜][\w▁]+[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_turn>|</?(?:think|tool_call|tool_response)>"  # noqa: RUF001
    r"|\[/?(?:SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS|ARGS|THINK)\]"
)
DEEPSEEK = ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>")  # noqa: RUF001
# BOS and EOS, by the start of a template's name.
FRAMES = {
    "qwen": (None, "<|im_end|>"),
    "smollm": ("<|im_start|>", "<|im_end|>"),
    "llama": ("<|begin_of_text|>", "<|eot_id|>"),
    "deepseek": DEEPSEEK,
    "gemma": ("<bos>", "<eos>"),
    "cohere": ("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>"),
    "gptoss": (None, "<|return|>"),
    "": ("<s>", "</s>"),
}
SENTENCEPIECE = ("sentencepiece", "mistral", "mistral_v2", "mistral_v3")
# Newlines stay together, as in the tokenizers of Llama 3 and Qwen.
WORDS = r" ?\w+| ?[^\s\w]+\n*|\s*\n+|\s+"
CORPUS = ["user assistant model system the weather in Paris is warm", "a\n\n", "\n\n\n", "  "]


def real_text(name):
    if not TRL_TEMPLATES.is_dir():
        pytest.skip(f"trl's copies of real chat templates are not in {TRL_TEMPLATES}: make install")
    return (TRL_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(text, name=""):
    """It adds BOS by itself, as Llama's does, and pads with EOS."""
    bos, eos = next(frame for start, frame in FRAMES.items() if name.startswith(start))
    core = Tokenizer(models.BPE())
    if name in SENTENCEPIECE:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(128)), "é"]
    else:
        words = pre_tokenizers.Split(Regex(WORDS), "isolated")
        in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.pre_tokenizer = pre_tokenizers.Sequence([words, in_bytes])
        core.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = sorted({*SPECIAL.findall(text), *filter(None, (bos, eos))})
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(CORPUS, trainer)
    if bos and name != "smollm2":
        first = [(bos, core.token_to_id(bos))]
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=first)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=bos, eos_token=eos, pad_token=eos, chat_template=text
    )


@cache
def real(name, **arguments):
    return ChatTemplate(tokenizer_for(real_text(name), name), arguments, [])


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def result(text):
    return {"role": "tool", "content": text}


def answer(text="", *cities, reasoning=None, **extra):
    turn = {"role": "assistant", "content": text, **extra}
    if cities:
        turn["tool_calls"] = [
            {
                "type": "function",
                "function": {"name": "weather", "arguments": {"city": city}},
            }
            for city in cities
        ]
    return turn | ({"reasoning_content": reasoning} if reasoning else {})


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
WEATHER = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "The sky now", "parameters": CITY},
    }
]


def read(record, for_test=False, last_only=False, **layout):
    """The conversation in a record, which is JSON or is written as JSON first."""
    record = parse_json(record if isinstance(record, str) else json.dumps(record))
    return conversation_of(record, for_test=for_test, layout=Layout(**layout), last_only=last_only)


def row(*turns, tools=None):
    return conversation_of({"messages": list(turns), "tools": tools}, for_test=False)


def numbered(name, count, **fields):
    """Records whose prompts are "NAME 0", "NAME 1" and so on."""
    return [{"messages": [user(f"{name} {n}"), answer("full")], **fields} for n in range(count)]


def spans(sequences):
    """For each trained answer: the tokens before it, and its own."""
    found = []
    for sequence in sequences:
        tokens, flags = sequence.input_ids.tolist(), [False, *sequence.labelled.tolist(), False]
        edges = [place for place, (a, b) in enumerate(pairwise(flags)) if a != b]
        found += [(tokens[:a], tokens[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
    return found


def trained(template, conversation):
    pairs = spans(template.training_sequences(conversation))
    return [template.decode(a + b)[len(template.decode(a)) :] for a, b in pairs]
