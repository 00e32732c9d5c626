"""Puts the turns of a row's fields in order: system prompt, history, prompt and answer."""

import re
from typing import Any

from orchestrator.data.schemas.flags import FLAG_KEYS, unused_keys
from orchestrator.data.schemas.messages import Text, Turn, TurnReader
from orchestrator.data.schemas.preferences import pair_in, split_at_fork
from orchestrator.data.schemas.recognition import missing
from orchestrator.data.schemas.tool_calls import Toolbox
from orchestrator.data.schemas.turn_fields import (
    BODY_KEYS,
    ROLE_KEYS,
    envelope_of,
    is_parts,
    listed_turns,
    role_of,
    structure_in,
    transcript_turns,
    turns_in,
)
from orchestrator.data.values import as_text, by_plain_name, is_blank, quoted, without
from orchestrator.templates.conversation import BadRow

ROLE_OF_PART = {"system": "system", "prompt": "user", "input": "user", "response": "assistant"}
# What a turn, or an API's request or reply, may hold. Any other key may be a part of the answer.
TURN_KEYS = FLAG_KEYS.union(ROLE_KEYS, BODY_KEYS) | {
    "messages", "system", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "thinking",
    "train_detail", "training_detail", "label", "name", "id", "type", "object", "index", "model",
    "created", "timestamp", "usage", "annotations", "logprobs", "finish_reason", "stop_reason",
    "system_fingerprint", "service_tier", "temperature", "top_p", "max_tokens", "stream", "seed",
}  # fmt: skip
NO_PROMPT = re.compile(r"(^|_)(id|uuid|source|split|dataset|model|lang|language)(_|$)")


class RowTurns:
    """Any field that may hold text may hold turns."""

    def __init__(
        self, fields: dict[str, Any], parts: dict[str, str], ignored: tuple[str, ...]
    ) -> None:
        self.unused: set[str] = set()
        self._fields, self._parts, self._ignored = fields, parts, ignored
        self._worse = pair_in(fields)[1]
        self._values = {
            part: fields[name] for part, name in parts.items() if not is_blank(fields[name])
        }
        self._listed: dict[str, list[Any]] = {}
        for part in ("messages", "history", "prompt", "input", "response", "system"):
            if part in self._values and (turns := self._turns_of(part)):
                self._listed[part] = turns
        # No API writes this key on a user's turn.
        padded = any(
            isinstance(turn, dict)
            and turn.get("tool_calls", 0) is None
            and role_of(turn.get("role") or turn.get("from")) == "user"
            for turns in self._listed.values()
            for turn in turns
        )
        self.toolbox = Toolbox.of(self._values.get("tools"), padded=padded, ignored=ignored)
        self._reader = TurnReader(self.toolbox, self.unused)

    def _turns_of(self, part: str) -> list[Any] | None:
        value, what = self._values[part], quoted(self._parts.get(part, part))
        if part == "history" and value == "[]":
            return None
        if part not in ("messages", "history") or (isinstance(value, str) and value[0] == "{"):
            value = self._values[part] = structure_in(value, what)
        envelope = without(envelope_of(value), self._ignored)
        for name in ("tools", "system"):
            inner = envelope.get(name)
            if not is_blank(inner) and self._values.setdefault(name, inner) != inner:
                raise BadRow(f'has "{name}" both in {what} and beside it; keep one')
        around = without(envelope, ("messages", "tools", "system"))
        self.unused |= unused_keys(around, of_answer=part == "response")
        if part in ("messages", "history"):
            return listed_turns(value, what)
        if isinstance(value, str):
            return transcript_turns(value) if self._worse and part != "system" else None
        if (turns := turns_in(value)) and isinstance(value, dict):
            keys = without(envelope or by_plain_name(value), TURN_KEYS.union(self._ignored))
            if other := next((name for name in keys if not is_blank(keys[name])), None):
                raise BadRow(
                    f"{what} holds a turn beside {quoted(other)}; name that in data.ignore_fields "
                    'to read the turn alone, or put the JSON as a string in the "content" of a turn'
                )
        return turns

    def _read(self, part: str) -> list[Turn]:
        if part not in self._values:
            return []
        what = quoted(self._parts.get(part, part))
        where = "" if part == "messages" else f" of {what}"
        if part in self._listed:
            return self._reader.read(self._listed[part], where)
        if part not in ROLE_OF_PART:
            return []
        if is_parts(value := self._values[part]):
            return self._reader.read([{"role": ROLE_OF_PART[part], "content": value}], where)
        return [Turn(ROLE_OF_PART[part], Text(as_text(value, what)))]

    def turns(self, *, for_test: bool) -> list[Turn]:
        """Without the system prompt's field."""
        if "messages" in self._parts and "messages" not in self._values:
            raise BadRow(
                f"{quoted(self._parts['messages'])} should be a list with at least one turn"
            )
        answer = self._read("response")
        asked = self._with_prompt(self._read("messages") or self._read("history"), answer)
        if not asked and not any(turn.role == "user" for turn in answer):
            return self._implicit_prompt()
        if answer:
            return self._answered(asked, answer)
        if not for_test and "messages" not in self._parts:
            name = self._parts["response"]
            return [*asked, Turn("assistant", Text(as_text(self._fields[name], quoted(name))))]
        return asked

    def with_system(self, turns: list[Turn]) -> list[Turn]:
        given = self._read("system")
        if not given or turns[0].role != "system":
            return given + turns
        if len(given) > 1 or given[0].content.text != turns[0].content.text:
            name = quoted(self._parts.get("system", "system"))
            raise BadRow(f"has a system turn and another {name}; keep one")
        return turns

    def _with_prompt(self, earlier: list[Turn], answer: list[Turn]) -> list[Turn]:
        prompt, extra = self._read("prompt"), self._read("input")
        if "input" in self._listed and prompt:
            if self._parts["input"] != "context" or not extra[-1].answers:
                name, other = self._parts["prompt"], self._parts["input"]
                raise BadRow(
                    f"{quoted(other)} holds turns, and {quoted(name)} a prompt; "
                    f"set data.columns.history={other} if they come before it, "
                    f"or data.columns={{system: {name}, prompt: {other}}}"
                )
            earlier, extra = earlier + extra, []
        if not prompt:
            prompt, extra = extra, []
        if extra and prompt[-1].role == "user":
            prompt[-1].content.add("\n" + extra.pop().content.text)
        if "messages" in self._parts:
            if all(_is_among(turn, earlier) for turn in prompt):
                return earlier
            if earlier[-1].role == "user" or _is_among(earlier[-1], answer):
                self.unused.add(self._parts["prompt"])  # The turns have a question of their own.
                return earlier
        turns = earlier + prompt + extra
        if "prompt" in self._listed and "response" in self._values:
            # As in TRL, the answers in a prompt are only there to be read.
            for turn in turns:
                turn.flag = bool(turn.flag) if turn.answers else None
        return turns

    def _implicit_prompt(self) -> list[Turn]:
        better, worse = self._values.get("response"), self._fields.get(self._worse or "")
        others = self._fields.keys() - {*self._parts.values(), self._worse}
        # Any other text may be the prompt, under a name that we do not know.
        texts = [self._fields[name] for name in others if not NO_PROMPT.search(name)]
        alone = not any(letter.isalpha() for letter in "".join(map(str, texts)))
        if "prompt" in self._parts:
            raise BadRow(f"{quoted(self._parts['prompt'])} is empty")
        are_texts = isinstance(better, str) and isinstance(worse, str)
        if alone and are_texts and (split := split_at_fork(str(better), str(worse))):
            return [Turn("user", Text(split[0])), Turn("assistant", Text(split[1]))]
        raise missing("a prompt", self._fields)

    def _answered(self, asked: list[Turn], answer: list[Turn]) -> list[Turn]:
        """An answer's field may repeat some of the prompt, or hold the whole conversation."""
        name = self._parts["response"]
        system = answer[:1] if answer[0].role == "system" else []
        answer = answer[len(system) :]
        if asked and asked[0].role == "system":
            if system and not system[0].says_the_same(asked[0]):
                raise BadRow(f"has a system turn, and another in {quoted(name)}; keep one")
            system, asked = asked[:1], asked[1:]
        if not asked or not answer:
            return system + asked + answer
        if answer[0].role != "user":
            if asked[-1].answers and "messages" in self._parts:
                asked = self._without_answer(asked, answer)
            return system + asked + answer
        if (merged := _overlapped(asked, answer)) is None and asked[-1].answers:
            replaced = _overlapped(asked[:-1], answer) if "messages" in self._parts else None
            merged = replaced or asked + answer
        if merged is None:
            raise BadRow(
                f"{quoted(name)} holds a conversation that does not have the row's prompt in it; "
                f"set data.columns.messages={name} to train on it as it is"
            )
        return system + merged

    def _without_answer(self, asked: list[Turn], answer: list[Turn]) -> list[Turn]:
        """The named answer takes the place of the one that the turns end in."""
        if not asked[-1].says_the_same(answer[-1]):
            if not self._worse and "prompt" not in self._parts:
                raise BadRow(
                    f"{quoted(self._parts['messages'])} ends in an answer, and "
                    f"{quoted(self._parts['response'])} is another; name only one in data.columns"
                )
            self.unused.add(f"the last answer in {self._parts['messages'][:20]}")
        elif asked[-1].flag is False or asked[-1].mask:
            answer[-1] = asked[-1]
        repeats = len(answer) <= len(asked) and _match(asked[-len(answer) :], answer)
        return asked[: -len(answer)] if repeats else asked[:-1]


def _is_among(turn: Turn, turns: list[Turn]) -> bool:
    return any(map(turn.says_the_same, turns))


def _match(some: list[Turn], others: list[Turn]) -> bool:
    return all(a.says_the_same(b) for a, b in zip(some, others, strict=False))


def _overlapped(asked: list[Turn], whole: list[Turn]) -> list[Turn] | None:
    """Both as one conversation, with the turns that they share once, and as `asked` flags them."""
    places = [(start, 0) for start in range(len(asked))]
    for start, offset in places + [(0, offset) for offset in range(1, len(whole))]:
        count = len(asked) - start
        if 0 < count <= len(whole) - offset and _match(asked[start:], whole[offset:]):
            shared = zip(asked[start:], whole[offset:], strict=False)
            kept = [a if a.flag is False or a.mask else b for a, b in shared]
            return asked[:start] + whole[:offset] + kept + whole[offset + count :]
    return None
