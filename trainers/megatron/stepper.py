"""Steps, scores, saves and restores a Megatron model for the loop."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import mpu, tensor_parallel

from trainers.batching.batches import Batch, Batcher, MicroBatch
from trainers.batching.tokens import TokenFile, training_file
from trainers.checkpoints.average import WeightAverage
from trainers.checkpoints.state import OPTIMIZER_FOLDER, WEIGHTS_FOLDER, CheckpointState
from trainers.checkpoints.tensor_files import save_tensors
from trainers.distributed.ranks import Ranks
from trainers.events import Notice, Ready, Report, WorkerError
from trainers.job import MicroBatchLimit, TrainJob
from trainers.megatron.arguments import UNPACKED_ARCHITECTURES, swift_arguments
from trainers.megatron.host import Feed, Host, swift_model_type
from trainers.megatron.optimizer_state import OptimizerState
from trainers.megatron.peft_export import PeftExport
from trainers.modeling.adapter import WEIGHTS_FILE
from trainers.modeling.coverage import coverage
from trainers.modeling.loading import compute_dtype, skeleton
from trainers.modeling.module_map import map_modules
from trainers.objectives.base import Predictions, create_objective
from trainers.schedule import Progress
from trainers.stepper import Step, StepResult, Tally
from trainers.storage.checksums import WrittenFiles
from trainers.storage.model_files import folder_with_weights

IGNORED_LABEL = -100


class MegatronStepper:
    average: WeightAverage | None = None

    def __init__(self, job: TrainJob, ranks: Ranks, report: Report) -> None:
        assert job.engine.megatron is not None
        self._job, self._layout = job, job.engine.megatron
        self.objective, self.progress = create_objective(job.objective), Progress()
        self._folder = folder_with_weights(job.model)
        self._dtype = str(compute_dtype(job.model.dtype, ranks.device)).removeprefix("torch.")
        data_parallel = ranks.size // (self._layout.tp * self._layout.pp)
        arguments = swift_arguments(
            job, str(self._folder), self._dtype, data_parallel, on_gpu=ranks.device.type == "cuda"
        )
        self._settings: dict[str, Any] = json.loads((self._folder / "config.json").read_text())
        arguments["padding_free"] = self._settings["model_type"] not in UNPACKED_ARCHITECTURES
        # It warms its kernels up on a row this long: by default, all the positions that the model has.
        arguments["max_length"] = int(training_file(job).lengths.max())
        self._host = Host({"model_type": swift_model_type(self._settings), **arguments}, job.seed)
        # ms-swift turns packing off by itself for some attention backends.
        self._packed: bool = self._host.args.padding_free
        limit = job.micro_batch if self._packed else MicroBatchLimit(sequences=1)
        if not self._packed:
            if not self.objective.token_sum:
                raise WorkerError(
                    f"The objective {job.objective.name} takes a row's sequences together, and "
                    "Megatron cannot pack this model's. Set parallel.engine=fsdp."
                )
            report(Notice("Megatron cannot pack these rows, so it takes them one at a time.", True))
        self._state = OptimizerState(self._host.optimizer, self._host.trained, ranks)
        self.ranks = ranks.with_axes(
            dp=mpu.get_data_parallel_group(), pp=mpu.get_pipeline_model_parallel_group()
        )
        self._batcher = Batcher(
            self.ranks,
            limit,
            packed=True,
            lockstep=True,
            whole_rows=not self.objective.token_sum,
            multiple=self._layout.pp if len(self._host.wrapped_models) > 1 else 1,
        )
        self._announce(report)
        if job.start:
            self._start_from(job.start)

    @property
    def members(self) -> list["MegatronStepper"]:
        return [self]

    def _announce(self, report: Report) -> None:
        job = self._job
        sizes = {(entry.name, entry.piece): entry.parameter.numel() for entry in self._host.trained}
        trained = {key: size for share in self.ranks.gather(sizes) for key, size in share.items()}
        factors = [] if job.lora is None else list(self._exported())
        if self.ranks.rank != 0:
            return
        shapes = skeleton(self._folder, job.model.trust_remote_code)
        if job.lora is None:
            covered = coverage(shapes, map_modules(shapes))
        else:
            self._export = PeftExport(shapes, job.lora, factors)
            covered = self._export.coverage
            if left_out := self._export.left_out:
                text = (
                    f"{len(left_out)} adapted layers, such as {left_out[0]}, are not part of "
                    "transformers' model. They are trained, and left out of the adapter."
                )
                report(Notice(text, warning=True))
        chosen = {
            "dtype": self._dtype,
            "packed": self._packed,
            "chunked_logits": False,
            "shared_prefixes": False,
        }
        report(Ready({**covered, **chosen, "trainable_parameters": sum(trained.values())}))

    def _start_from(self, adapter: Path) -> None:
        """The bridge loads what it exports, so the adapter is first put in that form."""
        assert self._job.lora is not None
        shapes = self.ranks.gather({name: tensor.shape for name, tensor in self._exported()})[0]
        blank = [(name, torch.empty(shape, device="meta")) for name, shape in shapes.items()]
        model = skeleton(self._folder, self._job.model.trust_remote_code)
        tensors = PeftExport(model, self._job.lora, blank).as_exported(adapter, blank)
        with tempfile.TemporaryDirectory() as folder, self._host.weights_in_place():
            save_tensors(Path(folder, WEIGHTS_FILE), tensors)
            self._host.bridge.load_weights(self._host.unwrapped_models, folder, peft_format=True)
            self._host.optimizer.reload_model_params()

    def _exported(self) -> Iterator[tuple[str, torch.Tensor]]:
        """A collective that gives rank 0 the adapter's tensors."""
        host = self._host
        exported: Iterator[tuple[str, torch.Tensor]] = host.bridge.export_weights(
            host.unwrapped_models, target_device="cpu", only_master_rank=True, peft_format=True
        )
        return exported

    def _feeds(
        self, file: TokenFile, rows: Sequence[int], tally: Tally, weight: float = 1.0
    ) -> list[Feed]:
        """The last stage adds them to the tally as it runs them."""

        def loss(micro: MicroBatch, log_probs: torch.Tensor, correct: torch.Tensor) -> torch.Tensor:
            return weight * tally.add(Predictions(micro, log_probs, correct))[0]

        batches = self._batcher.batches(file, rows)
        return [
            Feed(self._inputs(micro.batch), micro.batch.scored_slots, partial(loss, micro))
            for micro in batches
        ]

    def _new_tally(self) -> Tally:
        return Tally(self.objective, 1, 0, self.ranks.device)

    def _inputs(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Sequence parallelism cuts the row evenly, so the last sequence is lengthened to fit."""
        assert batch.position_ids is not None
        spare = -batch.input_ids.shape[1] % self._host.token_multiple
        input_ids = F.pad(batch.input_ids, (0, spare))
        onward = batch.lengths[-1] + torch.arange(spare, device=input_ids.device)
        labels = torch.full_like(input_ids, IGNORED_LABEL)
        if not batch.filler:
            labels[0, batch.scored_slots + 1] = batch.targets
        position_ids = torch.cat([batch.position_ids, onward[None]], 1)
        return {"input_ids": input_ids, "labels": labels, "position_ids": position_ids}

    def step(self, step: Step) -> list[StepResult]:
        if self._job.lora is not None and self._job.lora.dropout:
            torch.manual_seed(step.seed)
            tensor_parallel.model_parallel_cuda_manual_seed(step.seed)
        weight = step.file.labelled_in(step.rows) / step.denominator  # Undoes Megatron's own.
        tally = self._new_tally()
        logs = self._host.take_step(self._feeds(step.file, step.rows, tally, weight), step.rates[0])
        self.ranks.sum_over_batch(tally.totals)
        extra = {name: value for name, value in logs.items() if name.startswith("mtp_")}
        return [StepResult(tally.sums[0].tolist(), logs["grad_norm"], extra)]

    def score(
        self, members: Sequence[int], file: TokenFile, rows: Sequence[int], tally: Tally
    ) -> None:
        self._host.score(self._feeds(file, rows, tally))

    def save(self) -> Callable[[], Path]:
        job, host, progress = self._job, self._host, replace(self.progress)
        folder = job.staging / f"step-{progress.step}"
        state, written = CheckpointState(progress, job.seed, 1.0), WrittenFiles(folder)
        with host.weights_in_place():
            if job.lora is None:
                host.bridge.save_weights(host.unwrapped_models, str(folder / WEIGHTS_FOLDER))
            else:
                factors = list(self._exported())
            if progress.step:
                self._state.save(folder / OPTIMIZER_FOLDER, written)
        if self.ranks.rank == 0:
            if job.lora is None:
                self._write_model_config(folder / WEIGHTS_FOLDER)
            else:
                self._export.write(folder / WEIGHTS_FOLDER, factors, job.model)
        checksums = written.of_all_ranks(self.ranks.gather)

        def finish() -> Path:
            if self.ranks.rank == 0:
                state.seal(folder, checksums)
            return folder

        return finish

    def _write_model_config(self, folder: Path) -> None:
        settings = {k: v for k, v in self._settings.items() if k != "quantization_config"}
        (folder / "config.json").write_text(
            json.dumps({**settings, "dtype": self._dtype}, indent=2)
        )
        for file in [*self._folder.glob("generation_config.json"), *self._folder.glob("*.py")]:
            shutil.copyfile(file, folder / file.name)

    def restore(self, folder: Path) -> None:
        self.progress = CheckpointState.read(folder).progress
        if self.progress.step:
            # A step with no label and no rate, for the optimizer to make its state.
            feeds = self._feeds(training_file(self._job), [], self._new_tally())
            self._host.take_step(feeds, 0.0)
            with self._host.weights_in_place():
                self._state.restore(folder / OPTIMIZER_FOLDER, self.progress.step)

    def close(self) -> None:
        self._host.close()
