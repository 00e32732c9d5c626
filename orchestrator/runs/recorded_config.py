"""A config as a record or a sweep holds it, which another release may have written."""

from copy import deepcopy
from typing import Annotated, Any, Self

from pydantic import Field, PlainSerializer, PlainValidator, ValidationError

from orchestrator.config.schema import Config, LoraSection


class RecordedConfig(Config):
    """A key that it lacks reads as its default, unless `_with_former_defaults` says otherwise."""

    lora: LoraSection | None = Field()
    """Required, since a guess would take a model for an adapter."""
    stored: dict[str, Any] = Field(exclude=True, repr=False)
    """What is written back: no key is added, and none that is unknown here is dropped."""

    @classmethod
    def of(cls, config: object) -> Self:
        if isinstance(config, cls):
            return config
        stored = config.recorded() if isinstance(config, Config) else config
        if not isinstance(stored, dict):
            raise ValueError("should be a mapping")
        within = _with_former_defaults(stored)
        try:
            return cls.model_validate({**within, "stored": stored}, extra="ignore")
        except ValidationError as error:
            # An earlier release took values that are refused now. Only `stored` keeps them.
            for problem in error.errors():
                match problem["loc"], problem["input"]:
                    case (str(section), str(key)), int() | float() | str() if isinstance(
                        within[section], dict
                    ):
                        within[section].pop(key, None)
            return cls.model_validate({**within, "stored": stored}, extra="ignore")


def _with_former_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    config = deepcopy(stored)
    if isinstance(model := config.get("model"), dict) and model.get("quantize"):
        model.setdefault("quantize_experts", False)
    return config


ConfigField = Annotated[
    RecordedConfig, PlainValidator(RecordedConfig.of), PlainSerializer(lambda config: config.stored)
]
