"""Which test prompts count as trained on, through real templates and real token files."""

import unicodedata
from datetime import datetime
from itertools import count

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data.tokens.writer import token_batch
from orchestrator.evaluation.contamination import normalized, seen_rows
from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.conversation import Conversation
from tests.support.templates import (
    WEATHER,
    answer,
    real,
    real_text,
    result,
    system,
    tokenizer_for,
    user,
)
from tests.support.tiny import CHATML, make_tokenizer
from trainers.batching.tokens import SCHEMA

WITH_SYSTEM_TURN = ("qwen2_5", "qwen3", "llama3_2", "gptoss", "deepseekv3", "glm4moe", "phi3")


@pytest.fixture(scope="module")
def chatml():
    return ChatTemplate(make_tokenizer(), {}, [])


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("seen"), count()

    def write(rows):
        with pa.ipc.new_file(path := folder / f"{next(numbers)}.arrow", SCHEMA) as file:
            origins = [(number, 0, 0) for number, row in enumerate(rows) for _ in row]
            file.write_batch(token_batch([sequence for row in rows for sequence in row], origins))
        return path

    def find(template, trained, test, trained_with=None, change=lambda sequence: None):
        def conversation(row):
            return row if isinstance(row, Conversation) else Conversation(list(row))

        rows = [(trained_with or template).training_sequences(conversation(r)) for r in trained]
        change(rows[0][0])
        asked = [[template.test_sequence(conversation(row))] for row in test]
        return seen_rows(write(asked), [write(rows)], template)

    return find


@pytest.mark.parametrize(
    ("trained", "asked", "same"),
    [
        ("The disk is full.", "  the DISK\tis\n\nfull. ", True),
        ("Café in Straße", unicodedata.normalize("NFD", "CAFÉ IN STRASSE"), True),
        ("Диск полон", "диск\u00a0" + "полон".upper(), True),
        ("磁盘已满, GPU 1", "磁盘已满\uff0c\uff27\uff30\uff35 \uff11", True),
        ("2 + 3", "2+3", True),
        ("2 + 3", "2 - 3", False),
        ("pod 12", "pod 21", False),
        ("sum 1 23", "sum 12 3", False),
        ("10\u00b3", "103", False),
        ("name[Aromi], familyFriendly[no]", "name[Aromi], familyFriendly[yes]", False),
        ("The disk is full.", "disk is full.", False),
        ("Ran on 2027-03-14", "Ran on 2027-03-15", False),
    ],
)
def test_spellings(seen, chatml, trained, asked, same):
    rows = [[user("other"), answer("b")], [user(trained), answer("a")]]
    assert seen(chatml, rows, [[user("new")], [user(asked), answer("c")]]) == [1] * same


@given(st.lists(st.text("abAB 12\néÉж磁+", min_size=1, max_size=4).filter(str.strip), min_size=2))
def test_it_agrees_with_comparing_the_texts(seen, chatml, texts):
    trained, asked = texts[::2], texts[1::2]
    found = seen(chatml, [[user(t), answer("a")] for t in trained], [[user(t)] for t in asked])
    assert found == [
        n for n, text in enumerate(asked) if normalized(text) in map(normalized, trained)
    ]


@pytest.mark.parametrize("name", [*WITH_SYSTEM_TURN, "gemma", "mistral_v3", "smollm2"])
def test_every_trained_turn_counts_and_no_other(seen, name):
    talk = [system("Be brief."), user("a"), answer("b"), user("c"), answer("d"), user("e")]
    trained = Conversation([*talk, answer("f")], untrained=frozenset({4}))
    test = [talk[:2], talk[:4], talk, [talk[0], user("e")], [*talk[:2], answer("x"), *talk[3:]]]
    assert seen(real(name), [trained], test) == [0, 2]


def test_a_tool_result_is_part_of_the_prompt(seen):
    called = [user("Paris?"), answer("", "Paris")]
    trained = Conversation([*called, result("warm"), answer("Warm.")], WEATHER)
    test = [Conversation([*called, result(sky)], WEATHER) for sky in ("cold", "warm")]
    assert seen(real("qwen2_5"), [trained], test) == [1]


def test_an_answer_whose_opening_is_not_trained_still_follows_its_prompt(seen, chatml):
    def unlabel(sequence):
        sequence.labelled[sequence.labelled.argmax()] = False

    trained = [[user("disk"), answer("red green fault")]]
    assert seen(chatml, trained, [[user("disk")]], change=unlabel) == [0]


@pytest.mark.parametrize("name", WITH_SYSTEM_TURN)
def test_another_system_prompt_makes_another_question_only_if_it_can(seen, name):
    trained = [
        [system("Into French."), user("cat"), answer("chat")],
        [system("What is 1 + 1?"), user("Answer."), answer("2")],
        [system("What is 1 + 2?"), user("Answer."), answer("3")],
        [user("dog"), answer("chien")],
        [system("It is Monday."), user("cow"), answer("vache")],
        [system("It is Friday."), user("cow"), answer("vache")],
    ]
    same = [
        [system("It is Sunday."), user("cow"), answer("vache")],
        [user("cat"), answer("le chat")],
        [system("In French, please."), user("cat"), answer("chat")],
        [system("In French, please."), user("cat")],
        [system("Into French."), user("dog"), answer("chien")],
        [system("what is 1+2?"), user("Answer."), answer("three")],
    ]
    others = [
        [system("Into German."), user("cow"), answer("Kuh")],
        [system("Into German."), user("cat"), answer("Katze")],
        [system("What is 2 + 1?"), user("Answer."), answer("3")],
        [system("What is 2 + 2?"), user("Answer.")],
    ]
    assert seen(real(name), trained, same + others) == [*range(len(same))]


@pytest.mark.parametrize(
    "text",
    [
        "llama3_2",
        "gptoss",
        "mistral_medium_3_5_v2",
        "{{ strftime_now('%A, %B %e %Y, %H:%M:%S') }}" + CHATML,
        CHATML.replace("{{ m.content }}", "[{{ strftime_now('%d.%m.%y') }}] {{ m.content }}"),
    ],
    ids=lambda text: text[:24],
)
def test_the_day_that_a_template_prints_hides_nothing(seen, text):
    tokenizer = make_tokenizer(text) if "{" in text else tokenizer_for(real_text(text), text)
    then = ChatTemplate(tokenizer, {"strftime_now": datetime(2024, 2, 1).strftime}, [])
    trained = [
        [*opening, user("Go."), answer("a")]
        for opening in ([], [system("Due 2024-02-01.")], [system("Other.")])
    ]
    test = [[*row[:-1], answer("b")] for row in trained]
    test.append([system("Due 2024-02-02."), user("Go."), answer("b")])
    assert seen(ChatTemplate(tokenizer, {}, []), trained, test, trained_with=then) == [0, 1, 2]
