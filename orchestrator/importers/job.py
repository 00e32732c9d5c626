"""The other tool's job as it was read, and our config as it is being written."""

from dataclasses import dataclass, field
from typing import Any, Literal

from orchestrator.config.keys import assign, lookup
from orchestrator.importers.files import SearchPath
from orchestrator.importers.settings import Settings

Tool = Literal["LLaMA-Factory", "LLaMA-Factory v1", "swift sft", "megatron sft", "Axolotl"]
Launcher = Literal["torchrun", "accelerate", "deepspeed"]


@dataclass
class Job:
    tool: Tool
    settings: Settings
    paths: SearchPath
    environment: Settings
    launcher: Launcher | None
    launch: Settings
    """The launcher's flags, over its config file."""
    deepspeed: Settings | None = None
    config: dict[str, Any] = field(default_factory=dict)

    def put(self, key: str, value: Any) -> None:
        assign(self.config, key, value)

    def put_if_set(self, key: str, value: Any) -> None:
        """An empty value, 0 or false leaves our default."""
        if value:
            self.put(key, value)

    def get(self, key: str) -> Any:
        return lookup(self.config, key)
