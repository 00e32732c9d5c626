"""The commands that serve an export, with the options without which a server refuses or alters it."""

import json
import shlex
from dataclasses import dataclass, field

# What --max-lora-rank takes. It is 16 unless it is given.
VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
ADAPTER_NAME = "tuned"


@dataclass(frozen=True)
class ServedModel:
    float32: bool
    own_code: bool

    def commands(self, folder: str, base: str) -> list[str]:
        """Left to choose, both servers round float32 weights to 16 bits."""
        options = ["--trust-remote-code"] * self.own_code + ["--dtype", "float32"] * self.float32
        sglang = ["python", "-m", "sglang.launch_server", "--model-path", folder, *options]
        if self.float32:  # Its flash kernels take 16 bits only.
            sglang += ["--attention-backend", "torch_native"]
        return [shlex.join(["vllm", "serve", folder, *options]), shlex.join(sglang)]


@dataclass(frozen=True)
class ServedAdapter:
    rank: int
    commit: str | None
    own_code: bool
    own_prompts: bool
    """Beside an adapter, a server takes the base's template and stop tokens."""

    def commands(self, folder: str, base: str) -> list[str]:
        words = ["vllm", "serve", base, *["--trust-remote-code"] * self.own_code]
        if self.commit:
            words += ["--revision", self.commit]
        module = f"{ADAPTER_NAME}={folder}"
        if "=" in folder or "," in folder:  # vLLM reads such a path only as JSON.
            module = json.dumps({"name": ADAPTER_NAME, "path": folder})
        room = next(rank for rank in VLLM_RANKS if rank >= self.rank)
        words += ["--enable-lora", "--max-lora-rank", str(room), "--lora-modules", module]
        if self.own_prompts:
            words += ["--chat-template", f"{folder}/chat_template.jinja"]
            words += ["--generation-config", folder]
        return [shlex.join(words)]


@dataclass
class Written:
    """What an export's user should know."""

    notes: list[str] = field(default_factory=list)
    loader: str = "AutoModelForCausalLM"
    """The transformers class whose names an adapter's tensors have."""
    served: ServedModel | ServedAdapter | None = None
    """None if only a merged export is sure to be served rightly."""

    def commands(self, folder: str, base: str) -> list[str]:
        return self.served.commands(folder, base) if self.served else []
