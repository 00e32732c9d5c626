"""The config's JSON Schema. It takes each way of writing a value that loading does."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from orchestrator.config.schema import Config

TEXT, AUTO = {"type": "string"}, {"const": "auto"}
# By the name of the function that turns them into what the key's type takes.
OTHER_FORMS: dict[str, list[dict[str, Any]]] = {
    "_auto": [AUTO],
    "_spelled_out": [AUTO],
    "_interval": [{"enum": ["auto", "none", "off", False]}],
    "_names": [TEXT],
    "tracker_mode": [{"type": "boolean"}, {"enum": ["cloud", "off"]}],
}
BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


class _AsWritten(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        own, name = super().function_before_schema(schema), schema["function"]["function"].__name__
        others = [own["items"]] if name == "listed" else OTHER_FORMS.get(name)
        return {"anyOf": [own, *others]} if others else own

    def tagged_union_schema(self, schema: Any) -> dict[str, Any]:
        return {"anyOf": [self.generate_inner(choice) for choice in schema["choices"].values()]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def config_schema() -> dict[str, Any]:
    schema = _tidied(Config.model_json_schema(schema_generator=_AsWritten))
    sections = schema["$defs"]
    parallel = sections["ParallelSection"]["properties"]
    elastic = {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}
    for key, other in (("workers", elastic), ("deepspeed", TEXT)):
        words = {name: parallel[key].pop(name) for name in ("description", "default")}
        parallel[key] = {"anyOf": [parallel[key], other], **words}
    sections["SweepSection"]["properties"]["space"]["anyOf"][0] = {"type": "object"}
    schema["properties"]["env"]["additionalProperties"] = {"type": ["string", "number", "boolean"]}
    del sections["ModelSection"]["required"]  # An adapter names its base.
    return {"$schema": _AsWritten.schema_dialect, **schema, "title": "A raysft config"}


def _tidied(node: Any) -> Any:
    """pydantic keeps its own names for bounds that follow a validator."""
    if isinstance(node, list):
        return list(map(_tidied, node))
    if not isinstance(node, dict):
        return node
    tidy = {BOUNDS.get(key, key): _tidied(value) for key, value in node.items()}
    if isinstance(words := tidy.get("description"), str):
        tidy["description"] = " ".join(words.split())
    return tidy
