"""The commands that serve an export, with the options without which a server refuses or alters it."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# What --max-lora-rank takes. It is 16 unless it is given.
VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
ADAPTER_NAME = "tuned"


@dataclass
class Written:
    """What an export's user should know."""

    notes: list[str] = field(default_factory=list)
    loader: str = "AutoModelForCausalLM"
    """The transformers class whose names an adapter's tensors have."""
    nf4_experts: bool = False
    """Whether the adapter was trained on fused experts in NF4."""
    vocabulary: int | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    """The rows of token tables, and the settings, that an adapter needs of its base."""
    is_gguf: bool = False
    rounded: bool = False
    """Whether its weights were rounded to 16 bits."""
    checked: str = ""
    """How it was compared with the run."""
    commands: Callable[[str, str], list[str]] = lambda folder, base: []
    """Those that serve it. There are none if only a merged export is sure to be served rightly."""


def model_commands(folder: str, base: str, *, float32: bool, own_code: bool) -> list[str]:
    """Left to choose, both servers round float32 weights to 16 bits."""
    options = ["--trust-remote-code"] * own_code + ["--dtype", "float32"] * float32
    sglang = ["python", "-m", "sglang.launch_server", "--model-path", folder, *options]
    if float32:  # Its flash kernels take 16 bits only.
        sglang += ["--attention-backend", "torch_native"]
    return [shlex.join(["vllm", "serve", folder, *options]), shlex.join(sglang)]


def adapter_commands(
    folder: str, base: str, *, rank: int, commit: str | None, own_code: bool, own_prompts: bool
) -> list[str]:
    words = ["vllm", "serve", base, *["--trust-remote-code"] * own_code]
    if commit:
        words += ["--revision", commit]
    module = f"{ADAPTER_NAME}={folder}"
    if "=" in folder or "," in folder:  # vLLM reads such a path only as JSON.
        module = json.dumps({"name": ADAPTER_NAME, "path": folder})
    room = next(allowed for allowed in VLLM_RANKS if allowed >= rank)
    words += ["--enable-lora", "--max-lora-rank", str(room), "--lora-modules", module]
    if own_prompts:  # Beside an adapter, a server takes the base's template and stop tokens.
        words += ["--chat-template", f"{folder}/chat_template.jinja", "--generation-config", folder]
    return [shlex.join(words)]
