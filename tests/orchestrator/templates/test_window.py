"""Long conversations: the tokens of the turn-by-turn rule, for work that grows with their length."""

import random

import pytest

from orchestrator.templates.answers import answer_of
from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.conversation import BadRow
from orchestrator.templates.incremental import IncrementalEncoder
from orchestrator.templates.renderer import Renderer
from tests.support.templates import WEATHER, answer, real, result, row, spans, system, user
from tests.support.tiny import make_tokenizer

REAL = {
    "qwen2_5": {},
    "qwen3": {},
    "qwen3_5_think": {},
    "llama3_1": {},
    "deepseekv3_v5": {"thinking": True},
    "gptoss": {},
    "mistral": {},
}
TURN = "<|im_start|>{{ m.role }}\nEXTRA{{ m.content }}<|im_end|>\n"
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\nLAST{% endif %}"


def looping(extra="", last="", over="messages"):
    loop = "{% for m in " + over + " %}" + TURN.replace("EXTRA", extra) + "{% endfor %}"
    return loop + OPENING.replace("LAST", last)


# Each depends on turns that a window has left behind.
FAR_SIGHTED = {
    "numbers its turns": looping("{{ loop.index }}. "),
    "reminds from time to time": looping("{{ 'Be kind. ' if loop.index % 41 == 0 }}"),
    "counts back from the end": looping("{{ 'old ' if loop.revindex > 30 }}"),
    "remembers a switch": looping(
        last="{{ 'Hush' if messages | selectattr('content', 'eq', 'q9') | list }}"
    ),
    "marks each copy of the last question": looping(
        "{{ '! ' if m == (messages | selectattr('role', 'eq', 'user') | list)[-1] }}"
    ),
}


def by_the_plain_rule(template, conversation):
    """Every prompt rendered and tokenized whole; and whether it goes on from the answer before."""
    turns, tools = template.turns, conversation.tools
    messages, pairs = turns.dialect.spelled(conversation.messages), []
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and index not in conversation.untrained:
            found = answer_of(
                turns.mended, turns.dialect, turns.ending, messages[: index + 1], tools
            )
            pairs.append((found.prompt, found.text))
    prompts = template.tokenizer([prompt for prompt, _ in pairs], add_special_tokens=False)
    return prompts["input_ids"], [prompt + text for prompt, text in pairs]


def check(template, conversation):
    prompts, texts = by_the_plain_rule(template, conversation)
    sequences = template.training_sequences(conversation)
    pairs = spans(sequences)
    assert [before for before, _ in pairs] == prompts
    assert [template.decode(a + b).strip() for a, b in pairs] == [text.strip() for text in texts]
    trained = [a + b for a, b in pairs]
    breaks = sum(p[: len(t)] != t for p, t in zip(prompts[1:], trained, strict=False))
    assert len(sequences) == 1 + breaks


def trace(seed, answers, *, reasons=True, longest_round=16):
    """Rounds of any length, with turns that repeat and answers that are not trained."""
    draw, turns = random.Random(seed), [system("Be brief.")]
    thinks, words = draw.choice([0.2, 0.7, 1]) * reasons, draw.choice([1, 4, 1000])

    def marks():
        thought = f"hm {draw.randrange(words)}" if draw.random() < thinks else None
        return {"reasoning": thought, "weight": int(draw.random() < 0.9)}

    while len(turns) < 2 * answers:
        turns.append(user(f"q{draw.randrange(words)}"))
        for _ in range(draw.choice([0, 0, 1, 3, longest_round])):
            turns += [answer("", "Paris", **marks()), result(f"r{draw.randrange(words)}")]
        turns.append(answer(f"a{draw.randrange(words)}", **marks()))
    return row(*turns, tools=WEATHER)


@pytest.mark.parametrize(("seed", "name"), list(enumerate([*REAL, "qwen3", "mistral"])))
def test_a_long_row_has_the_tokens_and_labels_of_the_plain_rule(name, seed):
    check(real(name, **REAL[name]), trace(seed, 24, reasons=name != "llama3_1"))


def exchanges(count, same=()):
    questions = ["again" if n in same else f"q{n}" for n in range(count)]
    return row(*(turn for n, q in enumerate(questions) for turn in (user(q), answer(f"a{n}"))))


@pytest.mark.parametrize("kind", FAR_SIGHTED)
def test_a_template_that_looks_far_back_gets_the_plain_rule_too(kind):
    check(ChatTemplate(make_tokenizer(FAR_SIGHTED[kind]), {}, []), exchanges(40, same=(4, 33)))


def test_reasoning_that_has_left_the_view_is_dropped_at_the_next_question():
    steps = [answer("", "Paris", reasoning="Early." if n == 9 else None) for n in range(40)]
    calls = [turn for step in steps for turn in (step, result("sunny"))]
    ending = [answer("a"), user("r"), answer("b")]
    check(real("qwen3"), row(user("q"), *calls, *ending, *calls, *ending))


def test_a_template_that_forgets_old_turns_makes_a_long_row_bad():
    forgetful = ChatTemplate(make_tokenizer(looping(over="messages[-50:]")), {}, [])
    with pytest.raises(BadRow, match="leaves out the user's text of turn 1"):
        forgetful.training_sequences(exchanges(40))


def agent(count):
    steps = [(answer("", f"c{n}", reasoning=f"hm {n}"), result(f"r{n}")) for n in range(count)]
    return row(user("q"), *(turn for step in steps for turn in step), answer("a"), tools=WEATHER)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("llama3", exchanges),
        ("qwen2_5", agent),
        ("qwen3", exchanges),
        ("qwen3", agent),
    ],
)
def test_the_work_grows_with_a_rows_length_and_not_with_its_square(name, make, monkeypatch):
    template = real(name)
    render, encode, work = Renderer._render, IncrementalEncoder.encode, {}

    def rendering(self, messages, *others, **options):
        work["turns"] += len(messages)
        return render(self, messages, *others, **options)

    def encoding(self, text):
        work["characters"] += len(text)
        return encode(self, text)

    monkeypatch.setattr(Renderer, "_render", rendering)
    monkeypatch.setattr(IncrementalEncoder, "encode", encoding)

    def measure(count):
        work.update(turns=0, characters=0)
        assert len(spans(template.training_sequences(make(count))[-1:])) in (1, count, count + 1)
        return dict(work)

    short, long = measure(25), measure(100)
    assert all(long[kind] < 6 * short[kind] for kind in work)
