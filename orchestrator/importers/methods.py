"""What the tools add to plain fine-tuning, each under names of its own. The layout is known by now."""

from typing import Any

from orchestrator.config.yaml_text import typed
from orchestrator.importers.job import Job

EIGHT_BIT = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit")
NEARLY_EIGHT_BIT = ("adamw_torch_8bit", "adamw_torch_4bit", "ao_adamw_fp8")
ADAMW = (
    "adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "adamw_torch_npu_fused",
    "paged_adamw_32bit", "adamw",
)  # fmt: skip


def carry_methods(job: Job) -> None:
    settings = job.settings
    if job.get("parallel.engine") == "megatron":  # It has none of them, so they are listed as lost.
        return
    if job.get("lora"):
        job.put_if_set("lora.dora", settings.flag(settings.spelling("use_dora", "peft_use_dora")))
    if job.config.get("lora", {}) is not None:
        ratio = settings.spelling("loraplus_lr_ratio", "lorap_lr_ratio")
        job.put_if_set("lora.plus_ratio", settings.number(ratio))
    job.put_if_set("train.neftune_alpha", settings.number("neftune_noise_alpha"))
    if not job.get("train.objective") and settings.flag(
        settings.spelling("train_on_prompt", "train_on_inputs")
    ):
        job.put("train.on_prompts", True)
    _carry_optimizer(job)
    _carry_tokens(job)
    _carry_rope(job)


def _carry_optimizer(job: Job) -> None:
    settings, engine = job.settings, job.get("parallel.engine")
    name = settings.choice(key := "optimizer" if job.tool == "Axolotl" else "optim", ADAMW[0])
    whole = engine is None or (engine == "fsdp" and job.get("lora") and not job.get("parallel.ep"))
    if name not in (*EIGHT_BIT, *NEARLY_EIGHT_BIT):
        if name not in ADAMW:
            settings.lose(key, "raysft trains with AdamW")
    elif not whole:
        settings.lose(
            key, "a sharded optimizer is plain AdamW here, so that any layout gives one result"
        )
    else:
        job.put("train.optimizer", "adamw_8bit")
        if name in NEARLY_EIGHT_BIT:
            settings.lose(key, "bitsandbytes' 8-bit AdamW stands in")


def _carry_tokens(job: Job) -> None:
    settings, tokens = job.settings, []
    for key in ("add_tokens", "add_special_tokens", "new_special_tokens", "tokens"):
        value = settings.peek(key)
        if not isinstance(value, dict) and not str(value).endswith(".txt"):
            tokens += settings.names(key) if job.tool.startswith("LLaMA") else settings.items(key)
    if job.tool == "Axolotl":
        named = settings.section("special_tokens")
        tokens += named.items("additional_special_tokens")
        named.skip("pad_token", "unk_token")
    if tokens:
        job.put("model.special_tokens", list(dict.fromkeys(tokens)))
        settings.skip("resize_vocab")


def _carry_rope(job: Job) -> None:
    holder = job.settings
    if (section := holder.spelling("overrides_of_model_config", "model_config")) in holder:
        holder = holder.section(section)
    if not (given := holder.value("rope_scaling")):
        return
    is_name = isinstance(given, str) and not given.lstrip().startswith("{")
    rope: dict[str, Any] = {"type": given} if is_name else typed(holder.mapping("rope_scaling"))
    kind, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor")
    if kind not in ("yarn", "linear"):
        holder.lose("rope_scaling", "model.rope_scaling takes yarn or linear")
    elif type(factor) in (int, float):
        job.put("model.rope_scaling", {"type": kind, "factor": factor})
    else:
        holder.lose(
            "rope_scaling",
            "its factor follows from the model's positions, which importing does not read. If rows exceed "
            f"them, set model.rope_scaling={{type: {kind}, factor: N}}",
        )
