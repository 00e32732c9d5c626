"""Opens the model that a config names: its settings, tokenizer, modules and identity."""

import json
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors

from orchestrator import events
from orchestrator.config.schema import Config, ModelSection, RopeScaling
from orchestrator.errors import InputError, first_line
from orchestrator.models.fingerprints import (
    files_fingerprint,
    tensors_fingerprint,
    tokenizer_fingerprint,
)
from orchestrator.templates.chat_template import ChatTemplate
from trainers.job import ModelSpec
from trainers.storage import model_files
from trainers.storage.amended_model import amended, amended_settings, text_part
from trainers.storage.stores import StoreDown, StoreRefused, is_uri

EXPORT_FILE, GENERATION_FILE = "export.json", "generation_config.json"
AMENDING_KEYS = {"special_tokens", "rope_scaling"}
CHANGED_TOKENIZER = "its tokenizer has changed; the run's tokenizer/ holds the one that was trained"


@dataclass
class Model:
    section: ModelSection
    spec: ModelSpec

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate.load(self.spec.folder, self.section)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its config.json."""
        path = self.spec.folder / "config.json"
        adapter = (self.spec.folder / "adapter_config.json").exists()
        if not path.is_file():
            hint = "Name a transformers model"
            if adapter or (self.spec.folder / "adapter").is_dir():
                hint = "It holds an adapter; name its base, and this in model.adapter"
            raise InputError(f"model.path: {self.section.path} has no config.json. {hint}.")
        if adapter:
            raise InputError(
                f"model.path: {self.section.path} holds an adapter too, which transformers would "
                "put on the base each time it loads. Name a folder without adapter_config.json."
            )
        return _read_settings(path)

    @cached_property
    def skeleton(self) -> Any:
        """The model on torch's meta device."""
        from trainers.modeling.loading import skeleton

        kind = self.settings.get("model_type")
        folder = amended(self.spec.folder, self.spec, weights=False)
        try:
            return skeleton(folder, self.spec.trust_remote_code)
        except Exception as error:  # Each architecture refuses its config in a way of its own.
            own_code = "auto_map" in self.settings and not self.spec.trust_remote_code
            hint = " It brings its own code: set model.trust_remote_code=true to run it." * own_code
            raise InputError(
                f"model.path: the installed transformers cannot build {self.section.path} "
                f"(type {kind}) as a causal language model: {first_line(error)}{hint}"
            ) from None

    @property
    def quantization(self) -> dict[str, Any] | None:
        """How its files are quantized, if they are."""
        return getattr(self.skeleton.config, "quantization_config", None)

    @property
    def positions(self) -> int | None:
        """The longest sequence that the model was made for."""
        text = text_part(amended_settings(self.settings, self.spec))
        return text.get("max_position_embeddings") or text.get("n_positions")

    @property
    def rope_overrides(self) -> dict[str, Any]:
        """What `from_pretrained` needs, to scale RoPE as training did."""
        text = self.skeleton.config.get_text_config()
        own = {key: getattr(text, key) for key in ("rope_parameters", "max_position_embeddings")}
        return {"text_config": own} if "text_config" in self.settings else own

    def recorded(self) -> dict[str, Any]:
        return {
            "path": self.section.path,
            "revision": self.spec.revision,
            "type": self.settings.get("model_type"),
            "fingerprint": self.fingerprint,
            "tensors": None if self.spec.revision else self._tensors,
            "tokenizer": self._tokenizer,
        }

    def difference(self, recorded: dict[str, Any]) -> str | None:
        """What tells it from the model that a run recorded."""
        if not self.has_weights_of(recorded):
            return f"no longer the model that {recorded['path']} was"
        if not self.spec.revision and recorded.get("tokenizer") not in (None, self._tokenizer):
            return CHANGED_TOKENIZER
        return None

    def has_weights_of(self, recorded: dict[str, Any]) -> bool:
        # A snapshot in the hub's cache, named as a folder, is still that commit.
        if self.spec.folder.name == recorded["revision"]:
            return True
        return self.fingerprint == recorded["fingerprint"] and (
            not recorded.get("tensors") or self._tensors == recorded["tensors"]
        )

    def is_merged_from(self, curve: list[dict[str, Any]]) -> bool:
        """Whether it is an export of the run that these validations are of."""
        try:
            best = json.loads((self.spec.folder / EXPORT_FILE).read_bytes())["best"]
            return best["step"] > 0 and any(best.items() <= line.items() for line in curve)
        except (OSError, ValueError, KeyError, TypeError):
            return False

    @cached_property
    def fingerprint(self) -> str:
        """A hub model's commit. For a folder: its config, and samples of each weight file."""
        return self.spec.revision or files_fingerprint(self.spec, self.settings)

    @cached_property
    def _tensors(self) -> str:
        return tensors_fingerprint(self.spec)

    @cached_property
    def _tokenizer(self) -> str:
        return tokenizer_fingerprint(self.template.tokenizer)

    def generation_settings(self) -> dict[str, Any]:
        """Without the template's end-of-turn token among the stops, an answer goes on and on."""
        file = self.spec.folder / GENERATION_FILE
        settings = _read_settings(file) if file.exists() else {}
        settings.pop("_from_model_config", None)
        return {**settings, "eos_token_id": list(self.template.stop_tokens)}

    def save_tokenizer(self, folder: Path) -> None:
        """With the template, and its stop tokens if the model's own files lack one."""
        self.template.tokenizer.save_pretrained(folder)
        if set(self.template.stop_tokens) - set(self.template.model_stops):
            (folder / GENERATION_FILE).write_text(json.dumps(self.generation_settings(), indent=2))

    def download_weights(self) -> None:
        spec = self.spec
        if spec.origin and not all(path.exists() for path in model_files.weight_files(spec.folder)):
            events.say(f"Downloading {spec.origin} ...")
            folder = download(spec.origin, spec.revision)
            if not all(path.exists() for path in model_files.weight_files(folder)):
                raise InputError(
                    f"model.path: no safetensors weights of {spec.origin} could be had."
                )


def open_model(config: Config, commit: str | None = None) -> Model:
    """Fetches a hub model's config and tokenizer. `commit` pins a run that has begun."""
    section, hub_id, revision = config.model, None, None
    folder, uri = Path(section.path), section.path if is_uri(section.path) else None
    if uri:
        folder = download(uri, weights=False)
    elif not folder.is_absolute():
        folder = download(section.path, commit or section.revision, weights=False)
        hub_id, revision = section.path, folder.name
    elif not os.path.isdir(folder):  # noqa: PTH112 (it also takes a name that is too long)
        raise InputError(
            f"model.path: {folder} is not a folder. Name a model's folder, or a hub id."
        )
    if section.revision and not hub_id:
        events.warn(f"model.revision is ignored, because {section.path} is a folder.")
    # Megatron runs only architectures that transformers has too; their own code is often stale.
    own_code = section.trust_remote_code and config.parallel.engine != "megatron"
    options = section.dtype, section.quantize, own_code, uri, section.quantize_experts
    model = Model(section, ModelSpec(folder, hub_id, revision, *options))
    if section.special_tokens:
        tokens, rows = len(model.template.tokenizer), text_part(model.settings).get("vocab_size")
        model.spec = replace(model.spec, vocabulary=tokens if rows and tokens > rows else None)
    if scaling := section.rope_scaling:
        _check_scalable(Model(section, model.spec), scaling)
        model.spec = replace(model.spec, rope_scaling=(scaling.type, scaling.factor))
    return model


def _check_scalable(model: Model, scaling: RopeScaling) -> None:
    rope = getattr(model.skeleton.config.get_text_config(), "rope_parameters", None) or {}
    kind, positions = (
        rope.get("rope_type"),
        text_part(model.settings).get("max_position_embeddings"),
    )
    if (kind == "default" and positions) or (kind, rope.get("factor")) == (
        scaling.type,
        scaling.factor,
    ):
        return
    cause = f"is scaled already, by {kind}" if kind else "has no one RoPE for all its layers"
    raise InputError(
        f"model.rope_scaling: {model.section.path} {cause}. Remove the key; the model takes rows "
        f"of {model.positions or 0:,} tokens as it is."
    )


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError, OSError) as error:
        raise InputError(f"{path}: cannot be read: {first_line(error)}") from None


def download(
    origin: str, revision: str | None = None, *, weights: bool = True, key: str = "model.path"
) -> Path:
    """`origin` is a hub id or a URI, which `key` names."""
    try:
        if is_uri(origin):
            return model_files.copy_from_store(origin, weights=weights)
        return model_files.download(origin, revision, weights=weights)
    except (StoreDown, StoreRefused) as error:
        raise InputError(f"{key}: {error}") from None
    except hub_errors.GatedRepoError:
        problem = "is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN"
    except hub_errors.RevisionNotFoundError:
        problem = f"has no revision {revision}. Check model.revision"
    except hub_errors.RepositoryNotFoundError:
        problem = (
            "is neither a folder nor on the hub. Check the name; for a private model set HF_TOKEN"
        )
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        try:
            folder = model_files.download(origin, revision, weights=weights, offline=True)
        except (OSError, ValueError):
            problem = (
                f"is not a folder, and could not be downloaded ({first_line(error)}). "
                "Check the name and the network"
            )
        else:
            events.warn(f"The hub cannot be reached; using the cached copy of {origin}.")
            return folder
    raise InputError(f"{key}: {origin} {problem}.")
