"""A job as ms-swift's Megatron arguments. Needs none of its libraries."""

import re
from typing import Any

from trainers.job import TrainJob

FUSED_TARGETS = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj"),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj"),
    "linear_fc2": ("down_proj",),
}
NEEDS_TRANSFORMER_ENGINE = (
    "Megatron on GPUs needs Transformer Engine on every node: "
    "pip install --no-build-isolation 'transformer_engine[pytorch]'"
)
# The config decides these, or our data, checkpoints and loss depend on them.
RESERVED = {
    "model": "model.path",
    "torch_dtype": "model.dtype",
    "fp16": "model.dtype",
    "bf16": "model.dtype",
    "tuner_type": "lora",
    "target_modules": "lora.targets",
    "target_regex": "lora.targets",
    "modules_to_save": "lora.modules_to_save",
    "lora_rank": "lora.rank",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "use_rslora": "lora.rslora",
    "micro_batch_size": "train.micro_batch",
    "global_batch_size": "train.global_batch",
    "train_iters": "train.steps",
    "num_train_epochs": "train.epochs",
    "lr": "train.lr",
    "min_lr": "train.schedule",
    "lr_decay_style": "train.schedule",
    "lr_warmup_iters": "train.warmup",
    "lr_warmup_fraction": "train.warmup",
    "weight_decay": "train.weight_decay",
    "adam_beta1": "train.betas",
    "adam_beta2": "train.betas",
    "adam_eps": "train.eps",
    "clip_grad": "train.max_grad_norm",
    "eval_steps": "train.eval_every",
    "eval_iters": "train.eval_every",
    "save_steps": "train.eval_every",
    "seed": "seed",
    "output_dir": "output",
    "dataset": "data.train",
    "val_dataset": "data.validation",
    "max_length": "data.max_length",
    "template": "model.template",
    "tensor_model_parallel_size": "parallel.tp",
    "pipeline_model_parallel_size": "parallel.pp",
    "context_parallel_size": "parallel.cp",
    "expert_model_parallel_size": "parallel.ep",
    "expert_tensor_parallel_size": "parallel.etp",
    "pipeline_model_parallel_layout": "parallel.layout",
    "decoder_first_pipeline_num_layers": "parallel.layout",
    "decoder_last_pipeline_num_layers": "parallel.layout",
    "virtual_pipeline_model_parallel_size": "parallel.interleave",
    "mtp_num_layers": "parallel.mtp",
    "hub_token": "env",
    **dict.fromkeys(
        (
            "adapters", "mcore_model", "mcore_adapter", "merge_lora", "callbacks", "report_to",
            "packing", "padding_free", "sequence_parallel", "calculate_per_token_loss", "optimizer",
            "use_distributed_optimizer", "use_megatron_fsdp", "task_type", "lora_bias",
            "enable_dft_loss", "moe_grouped_gemm", "optimizer_cpu_offload",
            "use_precision_aware_optimizer", "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype",
        ),
        "",
    ),
}  # fmt: skip


# Only these may change when a run is resumed.
SPEED_ONLY = re.compile(
    r".*(overlap|fusion|recompute|manual_gc|align_|batch_p2p|nccl_).*"
    r"|attention_backend|moe_token_dispatcher_type|moe_enable_deepep"
)
# mcore-bridge's attention for these fails on packed rows.
UNPACKED_ARCHITECTURES = ("deepseek_v32", "deepseek_v4", "glm_moe_dsa")


def swift_arguments(
    job: TrainJob, folder: str, dtype: str, data_parallel: int, *, on_gpu: bool
) -> dict[str, Any]:
    layout, optimizer, lora = job.engine.megatron, job.optimizer, job.lora
    assert layout is not None
    extra = layout.options.get("megatron_extra_kwargs", {})
    defaults: dict[str, Any] = {
        "recompute_granularity": "full" if job.recompute else "none",
        "accumulate_allreduce_grads_in_fp32": True,
        "language_model_only": True,
        "attention_backend": "auto",  # Its own default needs flash-attn, and shuts out cuDNN.
        # The fused loss rounds its gradient to bfloat16, whatever the model's dtype.
        "cross_entropy_loss_fusion": dtype == "bfloat16",
        "moe_permute_fusion": on_gpu,
    }
    if job.recompute and "recompute_granularity" not in layout.options:
        defaults |= {"recompute_method": "uniform", "recompute_num_layers": 1}
    ours: dict[str, Any] = {
        "model": folder,
        "use_hf": True,
        "check_model": False,  # It would call ModelScope.
        "torch_dtype": dtype,
        "fp16": False,
        "bf16": dtype == "bfloat16",
        "ddp_backend": "nccl" if on_gpu else "gloo",
        "ddp_timeout": 1800,
        "output_dir": str(job.staging / "swift"),
        "add_version": False,
        "report_to": [],
        "seed": job.seed % 2**31 + 1,
        # It insists on these; batches come from our prepared tokens, at our rates.
        "dataset": [str(job.train_tokens)],
        "template": "default",
        "micro_batch_size": 1,
        "global_batch_size": data_parallel,
        "train_iters": job.steps,
        "lr": optimizer.lr,
        "lr_decay_style": "constant",
        "weight_decay": optimizer.weight_decay,
        "adam_beta1": optimizer.betas[0],
        "adam_beta2": optimizer.betas[1],
        "adam_eps": optimizer.eps,
        "clip_grad": optimizer.max_grad_norm or 0.0,
        "tensor_model_parallel_size": layout.tp,
        "sequence_parallel": layout.tp > 1,
        "pipeline_model_parallel_size": layout.pp,
        "pipeline_model_parallel_layout": layout.stages if layout.pp > 1 else None,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp,
        "mtp_num_layers": layout.mtp or None,
        "tuner_type": "full" if lora is None else "lora",
        # Routers are frozen, and so is the bias that DeepSeek's balance themselves with.
        "megatron_extra_kwargs": {"moe_router_bias_update_rate": 0.0, **extra},
    }
    if lora is not None:
        ours |= {
            "target_modules": list(layout.targets),
            "lora_rank": lora.rank,
            "lora_alpha": lora.alpha,
            "lora_dropout": lora.dropout,
            "use_rslora": lora.rslora,
        }
    return defaults | layout.options | ours
