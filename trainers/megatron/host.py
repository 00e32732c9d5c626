"""ms-swift's Megatron trainer, as `megatron_sft_main` builds it, with our data in place of its own.

The names that are private to ms-swift are used here and nowhere else.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from mcore_bridge.bridge import gpt_bridge
from mcore_bridge.model import get_mcore_model_type
from megatron.core import mpu
from megatron.core.pipeline_parallel import get_forward_backward_func
from swift.megatron.arguments import MegatronSftArguments
from swift.megatron.callbacks import MegatronCallback
from swift.megatron.pipelines.train.sft import MegatronSft
from swift.megatron.trainers import MegatronTrainer
from swift.megatron.utils import disable_forward_pre_hook, enable_forward_pre_hook, get_padding_to
from swift.model import MODEL_MAPPING
from swift.model.model_meta import get_matched_model_types
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from trainers.megatron.parameters import prepare_parameters


class Feed(NamedTuple):
    """A micro-batch for Megatron."""

    inputs: dict[str, torch.Tensor]
    scored: torch.Tensor
    """The positions that a label follows."""
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    """From the log-probability of each of those labels, and whether it was the likeliest."""


def swift_model_type(settings: dict[str, Any]) -> str | None:
    """ms-swift's name for the architecture in a config.json, if its Megatron side has it."""
    own = settings["model_type"].removesuffix("_text")
    candidates = [own, *get_matched_model_types(settings.get("architectures"))]
    return next(
        (name for name in candidates if name in MODEL_MAPPING and get_mcore_model_type(name)), None
    )


class Host(MegatronTrainer):
    def __init__(self, arguments: dict[str, Any], seed: int) -> None:
        self._seed = seed
        pipeline = MegatronSft(MegatronSftArguments(**arguments))
        super().__init__(pipeline.args, pipeline.template)
        # mcore-bridge leaves its own function here, which transformers' models then crash on.
        ROPE_INIT_FUNCTIONS.pop("default", None)
        for chunk in self.wrapped_models:
            chunk.ddp_config.check_for_nan_in_grad = False  # Our loop names the step and rows.
        self._log = _KeepLog(self)
        self.callbacks = [self._log]
        for chunk in self.unwrapped_models:
            self._note_right_tokens(model := getattr(chunk, "language_model", chunk))
            # Sequence parallelism gives the head a part of the row, and MTP has labels of its own.
            if model.post_process and not (
                self.config.sequence_parallel or self.config.mtp_num_layers
            ):
                self._skip_unlabelled(model)
        self.token_multiple: int = get_padding_to(self.args) or 1
        self.setup_model_training()

    def _prepare_peft_model(self, models: list[Any]) -> list[Any]:
        peft_models: list[Any] = super()._prepare_peft_model(models)
        self.trained = prepare_parameters(models, self._seed)
        return peft_models

    def _note_right_tokens(self, model: Any) -> None:
        """The model gives only losses, so its logits are met on their way there."""
        losses_of = model.compute_language_model_loss
        vocabulary = self.config.hf_config.get_text_config().vocab_size

        def noting(labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            first = mpu.get_tensor_model_parallel_rank() * logits.shape[-1]
            if first + logits.shape[-1] > vocabulary:
                # Rows that only pad the vocabulary for the split would take part in the softmax.
                padding = (
                    torch.arange(first, first + logits.shape[-1], device=logits.device)
                    >= vocabulary
                )
                logits = logits.masked_fill(padding, torch.finfo(logits.dtype).min)
            best, token = logits.detach().max(-1)
            token += first
            # Over the split vocabulary: the best logit, and the best that belongs to the label.
            bests = torch.stack([best, best.where(token == labels.T, -torch.inf)])
            torch.distributed.all_reduce(
                bests, torch.distributed.ReduceOp.MAX, mpu.get_tensor_model_parallel_group()
            )
            # Multi-token prediction comes here first; the last call is the model's own.
            self._correct = (bests[0] == bests[1]).T
            losses: torch.Tensor = losses_of(labels, logits)
            return losses

        model.compute_language_model_loss = noting

    def _skip_unlabelled(self, model: Any) -> None:
        """The head then computes no logits for prompts."""
        losses_of = model.compute_language_model_loss

        def select(_head: Any, given: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            return given[0][self._waiting[0].scored], *given[1:]

        def spread(labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            scored = self._waiting[0].scored
            losses, self._correct = (
                values.new_zeros(labels.shape).index_copy(1, scored, values)
                for values in (losses_of(labels[:, scored], logits), self._correct)
            )
            return losses

        model.output_layer.register_forward_pre_hook(select)
        model.compute_language_model_loss = spread

    def loss_func(self, output_tensor: torch.Tensor, **options: Any) -> Any:
        """Only the last stage calls it, for one batch after another."""
        _, labelled, metrics = super().loss_func(output_tensor, **options)
        _, scored, loss_of = self._waiting.popleft()
        loss = loss_of(-output_tensor.float().flatten()[scored], self._correct.flatten()[scored])
        return loss, labelled, metrics

    def take_step(self, batches: list[Feed], lr: float) -> dict[str, float]:
        """Gives ms-swift's own log. Megatron divides the gradients by the step's labelled tokens."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.run_train_step(self._feed(batches, training=True), None)
        return self._log.logs

    def score(self, batches: list[Feed]) -> None:
        with self.weights_in_place():
            get_forward_backward_func()(
                forward_step_func=self.forward_step,
                data_iterator=self._feed(batches, training=False),
                model=self.wrapped_models,
                num_microbatches=len(batches),
                seq_length=self.args.seq_length,
                micro_batch_size=1,
                forward_only=True,
            )

    def _feed(self, batches: list[Feed], *, training: bool) -> Any:
        """Each interleaved chunk reads the batches for itself, and changes what it reads."""
        self._waiting: deque[Feed] = deque(batches)
        self.args.num_microbatches = len(batches)
        for chunk in self.wrapped_models:
            chunk.train(training)
        feeds = [(dict(batch.inputs) for batch in batches) for _ in self.wrapped_models]
        return feeds if len(feeds) > 1 else feeds[0]

    @contextmanager
    def weights_in_place(self) -> Iterator[None]:
        """With `overlap_param_gather`, a step's new weights arrive only during the next forward."""
        if self._pre_hook_enabled:
            disable_forward_pre_hook(self.wrapped_models)
        yield
        if self._pre_hook_enabled:
            enable_forward_pre_hook(self.wrapped_models)

    def close(self) -> None:
        self.finalize_training()
        mpu.destroy_model_parallel()
        # Kept from this layout, it would garble the next one's export.
        gpt_bridge.EP_PP_GROUP = None


class _KeepLog(MegatronCallback):
    """The one callback. It replaces those that would validate, save and print."""

    logs: dict[str, float]

    def on_step_end(self) -> None:
        self.state.should_log = True

    def on_log(self, logs: dict[str, float]) -> None:
        self.logs = logs
