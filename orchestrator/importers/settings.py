"""Another tool's keys, from a file or from flags. It remembers which were read, so the rest can be listed."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.config import yaml_text
from orchestrator.errors import InputError

TRUTHS = yaml_text.TRUTHS | {"1": True, "t": True, "y": True, "0": False, "f": False, "n": False}
LARGEST = 2**32 - 1
Values = Mapping[str, Any] | Iterable[tuple[str, Any]]


@dataclass(frozen=True)
class Unknown:
    """A value that only running the script would give."""

    needs: str


@dataclass
class Notes:
    """What the user is told beside the config."""

    remarks: list[str] = field(default_factory=list)
    """How the input was understood, and what was assumed."""
    lost: list[str] = field(default_factory=list)
    """What was not carried over and may change the result, each with its place and the reason."""
    needless: list[str] = field(default_factory=list)
    """The keys that were not carried over and do not change what is learned."""


class Settings:
    def __init__(self, source: str, notes: Notes, prefix: str = "", values: Values = ()) -> None:
        self.source, self.notes, self.prefix = source, notes, prefix
        self._values = dict(values)
        self._places: dict[str, str] = {}
        self._read: set[str] = set()
        self._sections: list[Settings] = []

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def add(self, key: str, value: Any, where: str) -> None:
        self._values[key], self._places[key] = value, where

    def add_file(self, text: str, source: str) -> list[str]:
        """Gives the names of its keys. JSON is YAML, but for the tabs that may indent it."""
        is_json = text.lstrip().startswith("{")
        document = yaml_text.parse(text.replace("\t", " ") if is_json else text, source)
        if not isinstance(document.tree, dict):
            raise InputError(
                f"{source}: holds neither keys and values nor a command that trains, such as "
                "`llamafactory-cli train`, `swift sft` or `megatron sft`."
            )
        self._values |= document.tree
        self._places |= {key: f"{source}:{line}" for key, line in document.lines.items()}
        return list(document.tree)

    def where(self, key: str) -> str:
        return self._places.get(key, self.source)

    def spelling(self, *keys: str) -> str:
        """Of a key that was renamed between releases, the name that is in use."""
        return next((key for key in keys if key in self), keys[0])

    def peek(self, key: str) -> Any:
        return self._values.get(key)

    def is_known(self, key: str) -> bool:
        return key in self and _first_unknown(self._values[key]) is None

    def value(self, key: str) -> Any:
        self._read.add(key)
        if unknown := _first_unknown(self._values.get(key)):
            raise self.refusal(key, f"depends on {unknown.needs}. Write the value in its place")
        return self._values.get(key)

    def text(self, key: str, default: str = "") -> str:
        value = self.value(key)
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if isinstance(value, list | dict | bool):
            raise self.refusal(key, "should have one value")
        return default if value is None else str(value).strip()

    def choice(self, key: str, default: str = "") -> str:
        return "no" if self.value(key) is False else self.text(key, default).lower()

    def number(self, key: str, default: float = 0, least: float = 0) -> float:
        text = self.text(key, repr(default))
        number = float(text) if yaml_text.DECIMAL.fullmatch(text := text.replace("_", "")) else None
        if number is None or not math.isfinite(number) or not least <= number <= LARGEST:
            span = (
                f"from {least:g} to {LARGEST:,}" if number and number > 0 else f"{least:g} or more"
            )
            raise self.refusal(key, f"should be a number, {span}, not {text[:24]!r}")
        return number

    def whole(self, key: str, default: int = 0, least: int = 0) -> int:
        if not (number := self.number(key, default, least)).is_integer():
            raise self.refusal(key, f"should be a whole number, not {number:g}")
        return int(number)

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.value(key)) is None:
            return default
        if (found := truth(value)) is None:
            raise self.refusal(key, "should be true or false")
        return found

    def items(self, key: str) -> list[str]:
        value = self.value(key)
        items = value if isinstance(value, list) else [] if value is None else [value]
        if any(isinstance(item, list | dict | bool) for item in items):
            raise self.refusal(key, "should be a name or a list of names")
        return [text for item in items if item is not None and (text := str(item).strip())]

    def names(self, key: str) -> list[str]:
        """A list, or one text with commas."""
        return [
            name.strip() for item in self.items(key) for name in item.split(",") if name.strip()
        ]

    def mapping(self, key: str) -> dict[str, Any]:
        """On a command line, that is JSON."""
        value = self.value(key)
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = yaml_text.parse(value.replace("\t", " "), f"{self.where(key)}: {key}").tree
        if not isinstance(value, dict | None):
            raise self.refusal(key, "should hold keys and values")
        return value or {}

    def section(self, key: str, prefix: str | None = None) -> "Settings":
        inner = self.beside(self.where(key), f"{self.prefix}{key}." if prefix is None else prefix)
        for name, value in self.mapping(key).items():
            inner.add(name, value, self._places.get(f"{key}.{name}", self.where(key)))
        return inner

    def beside(self, source: str, prefix: str = "", values: Values = ()) -> "Settings":
        """More keys, whose unread ones are listed with these."""
        self._sections.append(Settings(source, self.notes, prefix, values))
        return self._sections[-1]

    def lose(self, key: str, reason: str) -> None:
        self._read.add(key)
        self.notes.lost.append(f"{self.where(key)}: {self.prefix}{key[:80]}: {reason}.")

    def skip(self, *keys: str) -> None:
        """These do not change what is learned."""
        self._read.update(keys)
        self.notes.needless += [self.prefix + key[:80] for key in keys if key in self._values]

    def remark(self, key: str, text: str) -> None:
        self.notes.remarks.append(f"{self.where(key)}: {self.prefix}{key}: {text}.")

    def refusal(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.where(key)}: {self.prefix}{key} {problem}.")

    def unread(self) -> Iterator[tuple["Settings", str]]:
        yield from [(self, key) for key in self._values if key not in self._read]
        for section in self._sections:
            yield from section.unread()


def truth(value: Any) -> bool | None:
    return TRUTHS.get(str(value).strip().lower())


def _first_unknown(value: Any) -> Unknown | None:
    values = value if isinstance(value, list) else [value]
    return next((inner for inner in values if isinstance(inner, Unknown)), None)
