"""Calls are read back from what each real template writes."""

import pytest

from orchestrator.templates.conversation import BadRow, Conversation
from orchestrator.templates.tool_calls import Call, CallSyntax, answer_text
from tests.support.templates import real, user

TEMPLATES = [
    "smollm2", "qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "llama3_1", "mistral_v3",
    "mistral_medium_3_5", "gptoss", "deepseekv3", "deepseekv4_1_flash", "glm4moe", "glm5", "gemma4",
    "lfm2_2_5", "nemotron_3_nano", "olmo3_instruct", "cohere2",
]  # fmt: skip
ARGUMENTS = {"city": "New York, NY", "days": 3, "unit": "C"}


def read(template, *calls):
    listed = [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    turn = {"role": "assistant", "content": "", "tool_calls": listed}
    return CallSyntax.of(template).calls_in(answer_text(template, Conversation([user("Hi"), turn])))


@pytest.mark.parametrize("name", TEMPLATES)
def test_arguments_are_values_in_any_order_of_keys(name):
    template = real(name)
    expected = Call("get_weather", (("city", '"New York, NY"'), ("days", "3"), ("unit", '"C"')))
    assert read(template, ("get_weather", ARGUMENTS)) == [expected]
    turned = dict(reversed(ARGUMENTS.items())) | {"days": 3.0}
    assert read(template, ("get_weather", turned)) == [expected]
    assert read(template, ("now", {})) == [Call("now", ())]
    nested = [read(template, ("f", {"where": {"x": [1, n]}})) for n in (2, 2, 3)]
    assert nested[0] == nested[1] != nested[2]
    assert (
        CallSyntax.of(template).calls_in('It is warm (about 20, they say), {"name": "Ann"}.') == []
    )
    try:
        both = read(template, ("get_weather", ARGUMENTS), ("add", {"n": 1}))
    except BadRow:
        assert name in ("llama3_1", "gptoss")  # One call in a turn.
    else:
        assert both == [expected, Call("add", (("n", "1"),))]


def test_a_call_in_json_counts_in_any_wrapping_and_a_broken_one_does_not():
    syntax = CallSyntax.of(real("qwen3_coder"))
    fenced = 'Sure:\n```json\n{"function": {"name": "f", "arguments": "{\\"a\\": true}"}}\n```'
    assert syntax.calls_in(fenced) == [Call("f", (("a", "true"),))]
    assert syntax.calls_in('<think>{"name": "f", "arguments": {}}</think>No.') == []
    assert syntax.calls_in('<tool_call>{"name": "f", "arguments": {"a": }}') == []
