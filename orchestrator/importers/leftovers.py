"""Sorts the keys that nothing has read: those that may change the result, and those that cannot."""

import re
from typing import Any

from orchestrator.config.yaml_text import typed
from orchestrator.importers.common import TEXT_ONLY
from orchestrator.importers.job import Job
from orchestrator.importers.settings import Settings, truth

SECRET = re.compile(
    r"(?!(bos|eos)_token)(.*_)?(token|api_?key|secret|password|access_key\w*|webhook_url)",
    re.IGNORECASE,
)
# Logging, loading, kernels, launching and saving; and the options of a feature that is listed itself.
NEEDLESS = re.compile(
    r"""
    (logging|log|dataloader(?!_drop_last)|preprocessing|ddp|fsdp|ray|rdzv|tpu|wandb|swanlab|hub
     |profiler|tensorboard|torch_compile|eval(?!_use_evalscope)|save|no_save|no_load|main|master
     |galore|apollo|badam|lora_ga|kt|vllm|sglang|bnb_4bit_quant)_\w+
    |\w+_(timeout|num_proc|dir|lr_embedding)|overwrite_\w+|(node|machine|local)_rank
    |lora_(rank|alpha|dropout|target|dtype)|target_modules|quant(ization)?_(method|type)
    |do_(train|eval)|plot_loss|disable_tqdm|run_name|include_\w+|compute_accuracy|acc_strategy
    |per_device_eval_batch_size|load_best_model_at_end|greater_is_better|predict_with_generate
    |flash_attn|attn_impl|experts_impl|(enable|use)_liger_kernel|use_unsloth(_gc)?|use_v1_kernels
    |kernel_config|init_config|use_reentrant_gc|gradient_checkpointing(_kwargs)?|padding_free|tf32
    |use_logits_to_keep|low_cpu_mem_usage|use_fast_tokenizer|load_from_cache_file|lazy_tokenize
    |streaming|buffer_size|shuffle_buffer_size|tokenized_path|data_seed|remove_unused_columns
    |model_(type|name|author)|check_model|add_version|load_args|create_checkpoint_symlink|use_ray|finetune
    |bnb_4bit_compute_dtype
    |(liger|flash|flex|tiled|otel|mlflow|expert_parallel|loss_watchdog|wandb)_\w+|lora_\w+_kernel
    |\w+_(implementation|attention|attn_impl|attn_kernel)|use_(\w+_)?(kernels|scattermoe|sonicmoe)
    |dataset_(prepared_path|processes)|saves_per_epoch|pad_to_sequence_len|tokenizer_(type|use_fast)
    |activation_offloading|cut_cross_entropy|experimental_skip_move_to_device|device_map|torch_compile
    |auto_resume_from_checkpoints|lora_fan_in_fan_out|resize_token_embeddings_to_32x|ddp|use_otel_metrics
    |model_quantization_config(_kwargs)?|llama4_linearized_experts|output_router_logits
    |sequence_parallel|moe_grouped_gemm|use_distributed_optimizer|export_hf_on_finish
    |sample_backend|max_new_tokens|temperature|top_[pk]|dcp_path|batching_workers|tags
    |compute_environment|debug|downcast_bf16|same_network|num_machines|standalone|config_file
    |zero3_\w+|deepspeed_multinode_launcher|gpu_ids|multi_gpu|enable_cpu_affinity
    |\w+_VISIBLE_DEVICES|MASTER_\w+|NODE_RANK|NNODES|NPROC_PER_NODE|FORCE_TORCHRUN|USE_(RAY|V1)
    |PATH|PYTHON\w+|LD_LIBRARY_PATH|WANDB_\w+|TOKENIZERS_PARALLELISM|DISABLE_VERSION_CHECK
    """,
    re.VERBOSE,
)
# What raysft does anyway, where that is not just "off".
ALWAYS_ON = (
    "double_quantization", "bnb_4bit_use_double_quant", "dataset_shuffle", "train_dataloader_shuffle",
    "ignore_pad_token_for_loss", "init_weights", "average_tokens_across_devices", "use_chat_template",
    "freeze_vit", "freeze_aligner", "freeze_vision_tower", "freeze_multi_modal_projector",
    "calculate_per_token_loss", "shuffle_merged_datasets",
)  # fmt: skip
AS_OURS: dict[str, Any] = {
    **dict.fromkeys(ALWAYS_ON, True),
    "batching_strategy": "normal",
    "metric_for_best_model": "loss",
    "mixed_precision": "bf16_mixed",
    "optimizer": "adam",
    "tuner_backend": "peft",
}
REASONS = {
    r"(neat_|sample_)?packing|use_packed_sequences|batching_strategy": (
        "raysft counts a batch in rows, so a step holds fewer tokens than a packed one; "
        "raise train.global_batch to match"
    ),
    r"system": "it names a file; give its text in data.system",
    r"resume_from_checkpoint|mcore_(model|adapter)|load": (
        "raysft resumes only its own runs; model.adapter starts from a PEFT adapter's weights"
    ),
    r"(mcore_)?ref_(model|adapter)\w*": "DPO's reference is the model that training starts from",
    r"rpo_alpha|pref_ftx|pref_bco_weight|(dpo_)?label_smoothing|ld_alpha": "raysft's DPO loss is the plain one",
    r"min_lr|eta_min|lr_scheduler_kwargs|lr_decay_iters": "see train.schedule and train.min_lr_ratio",
    r"use_(galore|apollo|badam|adam_mini|muon)|optimizer|optim_config": "raysft trains with AdamW",
    r"(peft_)?use_dora|lora(plus|p)_lr_ratio|neftune_noise_alpha|rope_scaling": "it does not apply to this job",
    r"pissa_init|init_weights|lora_bias|peft|(relora|jagged|lisa)\w*": "raysft trains LoRA, DoRA or all weights",
    r"unfrozen_parameters": "raysft trains an adapter, with lora.modules_to_save, or all weights",
    r"qat|fp8\w*|use_onebitllms|llmcompressor": "raysft does not train for quantized or sparse weights",
    r"(bos|eos)_token|eot_tokens|tokens": "the tokenizer and the chat template decide how a row begins and ends",
    r"(use|enable)_\w+_loss|loss_type|label_smoothing_factor": "the loss is plain cross-entropy",
    r"lora_(r|target_\w+)": "the job trains no adapter of its own",
    r"quantize_moe_experts": "experts are quantized only with the rest, by model.quantize=nf4",
    r"train_on_prompt": "see train.on_prompts",
    r"double_quantization|bnb_4bit_use_double_quant": "raysft always quantizes the scales too",
    r"decoder_(first|last)_pipeline_num_layers": "the stages are even; see parallel.layout",
    r"merge_lora": "the run delivers the adapter, not a merged model",
    r"external_plugins|custom_register_path": "raysft runs no plugins",
    r"(new_special|add|add_special)_tokens\w*|resize_vocab": "list the tokens in model.special_tokens",
    r"(?i)(image|video|audio|vit|aligner|fps)_\w+|max_pixels|freeze_(vi|aligner|multi)\w*": TEXT_ONLY,
    r"gradient_accumulation_steps": "the training arguments' own is taken",
    r"USE_(MODELSCOPE|OPENMIND)_HUB": "raysft reads the Hugging Face hub; check the ids",
    r"[A-Z][A-Z\d_]+": "not set by the config; see `env`",
}


def list_leftovers(job: Job) -> None:
    for settings, key in list(job.settings.unread()):
        if _agrees(settings, key):
            settings.skip(key)
        elif SECRET.fullmatch(key):
            settings.lose(key, "a secret is never copied; set it in the environment or log in")
        elif NEEDLESS.fullmatch(key):
            settings.skip(key)
        else:
            reasons = (reason for keys, reason in REASONS.items() if re.fullmatch(keys, key))
            settings.lose(key, next(reasons, "raysft has no such setting"))


def _agrees(settings: Settings, key: str) -> bool:
    value = typed(settings.peek(key))
    if key in AS_OURS and value is not None:
        return AS_OURS[key] in (value, truth(value))
    return value in (None, 0, "none", [], {}) or truth(value) is False
