"""Reads YAML into dicts, lists and text. The schema, not YAML's rules, decides what is a number."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import yaml

from orchestrator.errors import InputError
from orchestrator.files.text import DEEPEST

MOST_VALUES = 100_000
NULLS = {"null", "Null", "NULL", "~", "None"}
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
INTEGER = re.compile(r"[-+]?\d[\d_]{0,30}")
DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# Two items of a list that are one number, with a decimal comma or one between thousands.
ONE_NUMBER = re.compile(r"[-+]?\d+,0\d[\deE.+-]*")
MAYBE_ONE_NUMBER = re.compile(r"0,\d+|\d{1,3},\d{3}|\d,(5|25|75)|\d,\d+[eE][-+]?\d+")


class Unquoted(str):
    """A scalar without quotes: `1e-4` is a number as `train.lr`, and text as `name`."""


@dataclass
class Document:
    tree: Any
    lines: dict[str, int]
    """The line of each dotted key."""
    valueless: list[str]
    """The dotted keys that have no value, and so are not in the tree."""


def scalar(text: str) -> Unquoted | None:
    return None if text in NULLS else Unquoted(text)


def typed(value: Any) -> Any:
    """For the places where the schema leaves the type open."""
    if isinstance(value, dict):
        return {key: typed(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [typed(inner) for inner in value]
    if not isinstance(value, Unquoted):
        return value
    if INTEGER.fullmatch(value):
        return int(value.replace("_", ""))
    if DECIMAL.fullmatch(value):
        return float(value)
    return TRUTHS.get(value.lower(), str(value))


def parse(text: str, source: str) -> Document:
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = error.problem or ""
        hint = (
            "Indent with spaces." if "\\t" in problem else "Check indentation, colons and quotes."
        )
        if "`" in problem:
            hint = "Remove the ``` lines that came with the copy."
        if "\u00a0" in text:
            hint = "The file holds no-break spaces, as web pages do; replace them with plain ones."
        raise InputError(f"{source}:{line}: not valid YAML: {problem}. {hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{source}:{line}: holds a control character; remove it.") from None
    except RecursionError:
        raise InputError(f"{source}: nested over {DEEPEST} deep.") from None
    except (ValueError, OverflowError):
        raise InputError(f"{source}: holds a \\U escape that is no character.") from None
    builder = _Builder(text, source)
    tree = None if root is None else builder.build(root, ())
    return Document(tree, builder.lines, builder.valueless)


class Dumper(yaml.SafeDumper):
    """Quotes what `parse` takes for a number or a null and PyYAML does not, such as 1e3 and None."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_data(self, data: Any) -> yaml.Node:
        if not isinstance(data, str):
            return super().represent_data(data)
        plain = typed(scalar(data)) == data and data.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", str(data), None if plain else '"')


class _Builder:
    def __init__(self, text: str, source: str) -> None:
        self.lines: dict[str, int] = {}
        self.valueless: list[str] = []
        self._text, self._source = text, source
        self._values = 0

    def build(self, node: yaml.Node, path: tuple[str, ...], depth: int = 0) -> Any:
        self._values += 1
        if self._values > MOST_VALUES:
            raise self._error(node, f"its aliases expand to over {MOST_VALUES:,} values")
        if depth > DEEPEST:
            raise self._error(node, f"nested over {DEEPEST} deep")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise self._error(node, f"the tag {node.tag} is not supported; write a plain value")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            self._check_commas(node)
            return [self.build(item, path, depth + 1) for item in node.value]
        mapping: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        seen: dict[str, int] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error(key_node, "a key must be a plain name")
            key = key_node.value
            if key == "<<":
                merged = self.build(value_node, path, depth + 1)
                for part in merged if isinstance(merged, list) else [merged]:
                    if not isinstance(part, dict):
                        raise self._error(key_node, "<< takes a mapping")
                    inherited = part | inherited
                continue
            dotted = ".".join((*path, key))
            if key in seen:
                raise self._error(
                    key_node, f"{dotted} is already set on line {seen[key]}; keep one"
                )
            seen[key] = self.lines[dotted] = key_node.start_mark.line + 1
            # `lora:` with its lines commented out is no request for `lora: null`.
            if value_node.value != "" or value_node.style:
                mapping[key] = self.build(value_node, (*path, key), depth + 1)
            elif value_node.start_mark.index < value_node.end_mark.index:
                raise self._error(key_node, f"{dotted} begins with ! or &; put its value in quotes")
            elif ":" in self._text[key_node.end_mark.index : value_node.start_mark.index]:
                self.valueless.append(dotted)
            else:
                raise self._stray(key_node, path)
        return inherited | mapping

    def _stray(self, node: yaml.Node, path: tuple[str, ...]) -> InputError:
        """Within braces, YAML takes any word with no colon for a key."""
        in_env = "env" in (*path[:1], self._source.partition(".")[0])
        what = "a part of env" if in_env else f"`{node.value[:80]}`"
        if ":" in node.value or "=" in node.value:
            remedy = "Write `key: value`, with a space after the colon"
        else:
            remedy = (
                "Within braces a comma ends a value. Write a list as [a, b], a number as 1000 or "
                "0.001, and other text with a comma in quotes"
            )
        where = f" in {'.'.join(path)}" if path and not in_env else ""
        return self._error(node, f"{what}{where} reads as an unknown key with no value. {remedy}")

    def _check_commas(self, node: yaml.SequenceNode) -> None:
        """`[4,8]` is two numbers. `[0,001]` is not, nor is either half of `[1,500, 2,500]`."""
        items = [item for item in node.value if isinstance(item, yaml.ScalarNode)]
        pairs = [self._text[a.start_mark.index : b.end_mark.index] for a, b in pairwise(items)]
        spaced = any(", " in pair for pair in pairs)
        for pair in pairs:
            if ONE_NUMBER.fullmatch(pair) or (spaced and MAYBE_ONE_NUMBER.fullmatch(pair)):
                raise self._error(
                    node,
                    f"`{pair}` reads as two numbers. Write one as 1000 or 0.001, "
                    "or put a space after the comma",
                )

    def _error(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self._source}:{node.start_mark.line + 1}: {problem}.")
