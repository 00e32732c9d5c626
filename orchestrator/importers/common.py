"""What the tools say alike: the model, the adapter, quantization, and the run's place."""

import re
from collections.abc import Sequence
from typing import Any

from orchestrator.config.environment import is_harmless
from orchestrator.importers.files import local, looks_like_a_path
from orchestrator.importers.job import Job
from orchestrator.importers.settings import Settings

ONLY_TUNING = "raysft imports supervised fine-tuning, DPO and ORPO only"
USUAL_BETA = 0.1
TEXT_ONLY = "raysft trains on text only"
PREQUANTIZED = re.compile(r"\b(gptq|awq|bnb-4bit)\b", re.IGNORECASE)
WORKER_VARIABLES = re.compile(
    r"(NCCL|GLOO|NVTE|TORCH_NCCL)_\w+|PYTORCH(_CUDA)?_ALLOC_CONF|CUDA_DEVICE_MAX_CONNECTIONS"
    r"|OMP_NUM_THREADS",
    re.ASCII,
)
FOLDER_NAME = re.compile(r"\w[^/\\\x00-\x1f]{0,49}")


def carry_model(job: Job, key: str) -> None:
    settings = job.settings
    if not (path := local(settings, key, settings.text(key))):
        raise settings.refusal(key, "is missing; it should name the model's hub id or folder")
    found = job.paths.find(path)
    if looks_like_a_path(path) or (found and (found / "config.json").is_file()):
        path = job.paths.expect(settings, key, path)
    job.put("model.path", path)
    if (
        revision := settings.text(settings.spelling("model_revision", "revision_of_model"), "main")
    ) not in ("main", "master"):
        job.put("model.revision", revision)
    job.put_if_set("model.trust_remote_code", settings.flag("trust_remote_code"))


def trains_lora(job: Job, settings: Settings, key: str, default: str) -> bool:
    method = settings.choice(key, default)
    if method not in ("lora", "full"):
        raise settings.refusal(key, f"is {method[:24]}; raysft trains LoRA or all weights")
    if method == "full":
        job.put("lora", None)
    return method == "lora"


def carry_adapter(job: Job, key: str) -> bool:
    """Whether training starts from one, which then decides the `lora` keys."""
    settings = job.settings
    if not (names := settings.names(key)):
        return False
    if len(names) > 1 or settings.flag("create_new_adapter") or job.config.get("lora", {}) is None:
        raise settings.refusal(
            key,
            "is merged into the base by this job, and raysft trains on with one adapter. Merge it "
            "first, and name the result as the model",
        )
    path = local(settings, key, names[0])
    on_disk = looks_like_a_path(path) or job.paths.find(path)
    job.put("model.adapter", job.paths.expect(settings, key, path) if on_disk else path)
    return True


def carry_objective(job: Job, objective: str, beta: str) -> None:
    job.put("train.objective", objective)
    job.put("train.beta", job.settings.number(beta, USUAL_BETA))


def carry_preference_loss(job: Job) -> None:
    """By LLaMA-Factory's keys."""
    if (loss := job.settings.choice("pref_loss", "sigmoid")) not in ("sigmoid", "orpo"):
        raise job.settings.refusal("pref_loss", f"is {loss[:24]}; {ONLY_TUNING}")
    carry_objective(job, "dpo" if loss == "sigmoid" else "orpo", "pref_beta")


def remark_on_reference(job: Job, key: str) -> None:
    """With LoRA, the other tools take the bare base for DPO's reference unless told otherwise."""
    settings, start = job.settings, job.get("model.adapter")
    if job.get("train.objective") != "dpo" or not start:
        return
    if [str(job.paths.find(name) or name) for name in settings.names(key)] != [start]:
        settings.notes.lost.append(
            "DPO's reference is the adapter that training starts from, and not the base without it."
        )


def carry_targets(
    job: Job, settings: Settings, targets: str, saved: str, names: Sequence[str] = ()
) -> None:
    """`names` stand for the value of `targets`, if there are any."""
    names = names or ["all-linear" if name == "all" else name for name in settings.names(targets)]
    kept = [n for n in names if n == "all-linear" or re.fullmatch(r"[\w.]+", n)]
    kept = [n for n in kept if n not in ("lm_head", "embed_tokens", "output_layer")]
    if left := [name for name in names if name not in kept]:
        settings.lose(
            targets,
            f"no LoRA goes on {', '.join(left)[:200]}. raysft adapts linear layers by name; "
            "see lora.modules_to_save and train.router",
        )
    job.put("lora.targets", kept or ["all-linear"])
    whole = ["embed_tokens" if name == "all-embedding" else name for name in settings.names(saved)]
    job.put_if_set("lora.modules_to_save", whole)
    job.put_if_set("lora.rslora", settings.flag(settings.spelling("use_rslora", "peft_use_rslora")))


def carry_quantization(job: Job, settings: Settings, bits: str, method: str, kind: str) -> None:
    if not (width := settings.text(bits)):
        return
    if PREQUANTIZED.search(str(job.get("model.path")).rpartition("/")[2]):
        settings.choice(method)  # Such files train as they are.
    elif width != "4" or settings.choice(method, "bnb") not in ("bnb", "bitsandbytes", "auto"):
        settings.choice(method)
        settings.lose(
            bits,
            "raysft quantizes to 4 bits with bitsandbytes only, so the model is left whole; "
            "set model.quantize=nf4 if it does not fit",
        )
    elif job.get("lora") is None:
        raise settings.refusal(bits, "needs LoRA, as quantized weights cannot be trained")
    else:
        job.put("model.quantize", "nf4")
        job.put("model.quantize_experts", False)  # As transformers' QLoRA leaves them.
        if settings.choice(kind, "nf4") != "nf4":
            settings.lose(kind, "nf4 stands in")


def carry_router(job: Job, key: str) -> None:
    if not (weight := job.settings.number(key)):
        return
    if job.get("lora") is None and job.get("parallel.engine") != "megatron":
        job.put("train.router", True)
        job.put("train.router_balance", weight)
    else:
        job.settings.lose(key, "the routers stay frozen, with no balancing loss; see train.router")


def carry_hold_out(job: Job, key: str) -> None:
    settings = job.settings
    share = settings.number(key)
    if job.get("data.validation"):
        return
    if 0 < share < 1:
        job.put("data.validation_fraction", share)
    elif share:
        settings.lose(key, "data.validation_fraction is a share, not a count; 5% are held out")
    elif key in settings and job.tool == "Axolotl":
        job.put("train.eval_every", "never")
    else:
        settings.notes.remarks.append(
            "Validation: the input has none, and raysft uses some to choose the best step. It holds out "
            "5% of the rows, which shortens an epoch; with train.eval_every=never it trains on all."
        )


def add_sources(job: Job, split: str, sources: list[dict[str, Any]]) -> None:
    job.put_if_set(f"data.{split}", [s["path"] if list(s) == ["path"] else s for s in sources])


def carry_weights(job: Job, key: str, weights: list[str], sources: list[dict[str, Any]]) -> None:
    settings = job.settings
    if len(weights) != len(sources):
        raise settings.refusal(key, f"should have a number for each of {len(sources)} datasets")
    for source, weight in zip(sources, weights, strict=True):
        alone = settings.beside(settings.where(key), values={key: weight})
        source["weight"] = alone.number(key, least=1e-9)


def carry_run(job: Job) -> None:
    """The run gets a folder of its own below theirs, so nothing of theirs is overwritten."""
    settings = job.settings
    key = settings.spelling("output_dir", "save")
    if settings.is_known(key) and (folder := settings.text(key)) and "://" not in folder:
        job.put("output", str(job.paths.absolute(folder)))
    elif key in settings:
        settings.skip(key)
        settings.remark(key, "not a plain folder, so the run goes to `runs` beside the config")
    if settings.is_known("run_name") and FOLDER_NAME.fullmatch(str(settings.peek("run_name"))):
        job.put("name", settings.text("run_name"))
    if "seed" in settings:
        job.put("seed", settings.whole("seed"))
    environment = job.environment
    for _, name in environment.unread():
        plain = environment.is_known(name) and is_harmless(name, str(environment.peek(name)))
        if WORKER_VARIABLES.fullmatch(name) and plain:
            job.put(f"env.{name}", str(environment.value(name)))
