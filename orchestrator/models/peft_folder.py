"""Reads a LoRA adapter as PEFT stores it, whoever trained it, and fits it to a model."""

import hashlib
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.config.loading import ADAPTER_CONFIG
from orchestrator.errors import InputError, first_line
from orchestrator.files.atomic import write_json
from orchestrator.files.text import read_small_json, read_small_text
from orchestrator.models.model import AMENDING_KEYS, EXPORT_FILE
from trainers.job import LoraSpec

WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin")
TEMPLATE_FILE, PREFIX, DOWN = "chat_template.jinja", "base_model.model.", ".lora_A.weight"
NOT_PLAIN = (
    "use_qalora", "rank_pattern", "alpha_pattern", "lora_bias", "layer_replication",
    "alora_invocation_tokens", "arrow_config",
)  # fmt: skip
# The others, such as PiSSA, also change the base's weights.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
MERGE_IT = "Merge it into its base with PEFT, and name the result in model.path."


@dataclass(frozen=True)
class PeftFolder:
    path: Path
    unwrapped: bool = False
    """Whether its names lose the multimodal model that is around the text part."""

    @cached_property
    def settings(self) -> dict[str, Any]:
        file = self.path / ADAPTER_CONFIG
        if not isinstance(found := read_small_json(file), dict):
            raise InputError(f"model.adapter: {file} should hold PEFT's settings.")
        plain = {
            "peft_type": found.get("peft_type") == "LORA",
            "r": type(found.get("r")) is int,
            "lora_alpha": type(found.get("lora_alpha")) in (int, float),
            "bias": found.get("bias", "none") == "none",
            "init_lora_weights": found.get("init_lora_weights", True) in PLAIN_STARTS,
        } | {key: not found.get(key) for key in NOT_PLAIN}
        for key in (key for key, holds in plain.items() if not holds):
            raise InputError(
                f"model.adapter: {file} has {key}: {str(found.get(key))[:60]}, and raysft trains "
                f"only plain LoRA and DoRA. {MERGE_IT}"
            )
        return found

    def tensors(self) -> dict[str, Any]:
        import torch
        from safetensors.torch import load_file

        files = [self.path / name for name in WEIGHTS_FILES]
        file = next(filter(Path.exists, files), files[0])
        try:
            stored = (
                load_file(file) if file == files[0] else torch.load(file, "cpu", weights_only=True)
            )
            return {
                re.sub(r"\blanguage_model\.", "", name) if self.unwrapped else name: (
                    tensor.float() if tensor.is_floating_point() else tensor
                )
                for name, tensor in stored.items()
            }
        except Exception as error:  # Each format fails in ways of its own.
            raise InputError(
                f"model.adapter: {file} cannot be read ({first_line(error)}). Copy it again."
            ) from None

    @cached_property
    def shapes(self) -> dict[str, Any]:
        return {name: tensor.shape for name, tensor in self.tensors().items()}

    @cached_property
    def sha256(self) -> str:
        """Of its tensors and their scale, so that a copy in another form has the same."""
        digest = hashlib.sha256(f"{self.scale:.9g}".encode())
        for name, tensor in sorted(self.tensors().items()):
            digest.update(name.encode())
            digest.update(tensor.contiguous().numpy().tobytes())
        return digest.hexdigest()

    @property
    def scale(self) -> float:
        return scale_of(*(self.lora_keys[f"lora.{key}"] for key in ("rank", "alpha", "rslora")))

    @cached_property
    def template(self) -> str | None:
        if (file := self.path / TEMPLATE_FILE).exists():
            return read_small_text(file)
        settings = read_small_json(f) if (f := self.path / "tokenizer_config.json").exists() else {}
        text = settings.get("chat_template") if isinstance(settings, dict) else None
        return text if isinstance(text, str) else None

    @property
    def lora_keys(self) -> dict[str, Any]:
        """The nearest that a config can say. `spec_for` is exact."""
        layers = {_leaf(name) for name in self._adapted} - {"experts"}
        saved = self.settings.get("modules_to_save") or ()
        return {
            "lora.rank": self.settings["r"],
            "lora.alpha": self.settings["lora_alpha"],
            "lora.rslora": bool(self.settings.get("use_rslora")),
            "lora.dora": bool(self.settings.get("use_dora")),
            "lora.targets": sorted(layers | self._expert_weights),
            "lora.modules_to_save": [n for n in saved if any(f".{n}." in s for s in self.shapes)],
        }

    @property
    def model_keys(self) -> dict[str, Any]:
        """How its base was amended, if it is an export of ours."""
        manifest = read_small_json(file) if (file := self.path / EXPORT_FILE).exists() else {}
        keys = manifest.get("model") if isinstance(manifest, dict) else None
        return {f"model.{key}": keys[key] for key in AMENDING_KEYS if keys and key in keys}

    @property
    def _tokens(self) -> tuple[int, ...]:
        """Those whose rows it trains. PEFT takes one list, or one for each table."""
        given = self.settings.get("trainable_token_indices") or []
        first, *others = given.values() if isinstance(given, dict) else [given]
        numbers = isinstance(first, list) and all(type(token) is int for token in first)
        if not numbers or any(other != first for other in others):
            raise InputError(f"model.adapter: its tables train different tokens. {MERGE_IT}")
        return tuple(first)

    @property
    def _adapted(self) -> set[str]:
        names = (name.removeprefix(PREFIX) for name in self.shapes if name.endswith(DOWN))
        return {name.removesuffix(DOWN).replace(".base_layer", "") for name in names}

    @property
    def _expert_weights(self) -> set[str]:
        return set(map(_leaf, self.settings.get("target_parameters") or ())) - {"weight"}

    def fitted_to(self, skeleton: Any) -> "PeftFolder":
        wrapped = any("language_model." in name for name, _ in skeleton.named_modules())
        return replace(self, unwrapped=not wrapped)

    def spec_for(self, skeleton: Any) -> LoraSpec:
        """From the tensors themselves: the settings may name their layers by patterns."""
        from trainers.merging.changes import on_skeleton
        from trainers.modeling.module_map import is_within, map_modules
        from trainers.modeling.targets import shortest_suffixes
        from trainers.modeling.token_rows import ROWS

        known, keys = map_modules(skeleton), self.lora_keys
        modules, weights = [n for n, _ in skeleton.named_modules()], list(skeleton.state_dict())
        experts = {
            name
            for name in known.expert_parameters
            if name.rpartition(".")[0] in self._adapted and _leaf(name) in self._expert_weights
        }
        whole = {name.rpartition(".")[0] for name in weights if PREFIX + name in self.shapes}
        saved = {name for name in whole if not is_within(name, whole - {name})}
        spec = LoraSpec(
            keys["lora.rank"],
            keys["lora.alpha"],
            shortest_suffixes(self._adapted & set(known.linears), modules),
            shortest_suffixes(experts, weights),
            shortest_suffixes(saved, modules, whole_parts=False),
            rslora=keys["lora.rslora"],
            dora=keys["lora.dora"],
            tokens=self._tokens,
            token_tables=tuple(n.split(".")[-3] for n in self.shapes if n.endswith(f".{ROWS}")),
        )
        expected: dict[str, Any] = {}
        if spec.modules or spec.expert_parameters:
            (adapter := on_skeleton(skeleton, spec)).remove()
            expected = {n: t.shape for n, t in (adapter.parameters | adapter.buffers).items()}
        odd = sorted(n for n in {*expected, *self.shapes} if expected.get(n) != self.shapes.get(n))
        if odd or not expected:
            raise InputError(
                f"model.adapter: {self.path} does not fit the linear layers of model.path: "
                f"{len(odd)} of its tensors are missing, unknown or of another shape, such as "
                f"{', '.join(odd[:1])}. Check that model.path is its base. If so: {MERGE_IT}"
            )
        return spec

    def write(self, folder: Path, spec: LoraSpec, base: str) -> None:
        """As the workers read it."""
        from trainers.checkpoints.tensor_files import save_tensors
        from trainers.modeling.adapter import trainable_tokens

        save_tensors(
            folder / WEIGHTS_FILES[0], {n: t.contiguous() for n, t in self.tensors().items()}
        )
        settings = {"peft_type": "LORA", "r": spec.rank, "lora_alpha": spec.alpha}
        settings |= {"use_rslora": spec.rslora, "target_modules": spec.modules}
        settings |= {
            "target_parameters": spec.expert_parameters,
            "modules_to_save": spec.saved_modules,
            "use_dora": spec.dora,
            "trainable_token_indices": trainable_tokens(spec),
        }
        write_json(folder / ADAPTER_CONFIG, settings | {"base_model_name_or_path": base})
        if self.template:
            (folder / TEMPLATE_FILE).write_text(self.template, encoding="utf-8")


def scale_of(rank: int, alpha: float, rslora: bool) -> float:
    return float(alpha / rank ** (0.5 if rslora else 1))


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
