"""What one job trains. It is saved whole and by name, so any engine and world size can go on."""

import copy
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from trainers.checkpoints.average import WeightAverage
from trainers.checkpoints.state import OPTIMIZER_FOLDER, WEIGHTS_FOLDER, CheckpointState
from trainers.checkpoints.tensor_files import (
    LARGEST_FILE,
    Pending,
    copies_of,
    read_folder,
    save_tensors,
    write_shards,
)
from trainers.engines.base import Engine, Moment, OptimizerState
from trainers.job import TrainJob
from trainers.modeling.adapter import WEIGHTS_FILE, Adapter
from trainers.modeling.coverage import element_count
from trainers.modeling.precision import float32_parameters
from trainers.schedule import Progress
from trainers.storage.checksums import WrittenFiles
from trainers.storage.model_files import folder_with_weights

MASTER = "master"


class TrainState:
    """An adapter, or else the whole model, with its optimizer's state and its progress."""

    def __init__(
        self,
        job: TrainJob,
        engine: Engine,
        adapter: Adapter | None,
        optimizer: OptimizerState,
        idle_step: Callable[[], None] = lambda: None,
    ) -> None:
        """`idle_step` has no gradient and no rate. Optimizers make their state in it, and take up weights."""
        self._job, self._engine, self._adapter, self._optimizer = job, engine, adapter, optimizer
        self._idle_step = idle_step
        steps = job.averaged_steps
        self.average = WeightAverage(steps, self._weights, self._set_weights) if steps else None
        self.progress = Progress()
        if adapter is None:
            self._parameters = dict(engine.model.named_parameters())
            state = engine.model.state_dict(keep_vars=True)
            self._buffers = {k: v for k, v in state.items() if not isinstance(v, nn.Parameter)}
        else:
            self._parameters, self._buffers = adapter.parameters, adapter.buffers
        self._trained = {name: p for name, p in self._parameters.items() if p.requires_grad}
        self._weight_dtype = engine.dtype if adapter is None else torch.float32

    def _weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, self._optimizer.read(p)) for name, p in self._trained.items())

    def _set_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        for name, parameter in self._trained.items():
            self._optimizer.write(parameter, weights[name])
        self._idle_step()

    def save(self) -> Callable[[], Path]:
        """Gives what is left to do, which needs neither the model nor the other ranks."""
        ranks, progress = self._engine.ranks, replace(self.progress)
        folder = self._job.staging / f"step-{progress.step}"
        state = CheckpointState(progress, self._job.seed, self._optimizer.loss_scale)
        written, checksums = WrittenFiles(folder), {}
        kept = float32_parameters(self._engine.model)
        weights = {
            name: self._pending(p, None, torch.float32 if p in kept else self._weight_dtype)
            for name, p in self._parameters.items()
        }
        weights |= {name: Pending(b.nbytes, b.detach) for name, b in self._buffers.items()}
        optimizer = self._optimizer_tensors() if progress.step else {}
        held = self.average.files(folder) if self.average else {}
        if self._adapter is None:
            write_shards(folder / WEIGHTS_FOLDER, "model", weights, ranks, written)
        else:
            held[folder / WEIGHTS_FOLDER / WEIGHTS_FILE] = copies_of(weights, ranks)
        if self._adapter is None or sum(p.size for p in optimizer.values()) > LARGEST_FILE:
            if optimizer:
                write_shards(folder / OPTIMIZER_FOLDER, "state", optimizer, ranks, written)
            checksums = written.of_all_ranks(ranks.gather)
        elif optimizer:
            held[folder / OPTIMIZER_FOLDER / "state.safetensors"] = copies_of(optimizer, ranks)
        if ranks.rank != 0:
            return lambda: folder
        if self._adapter is None:
            self._write_model_config(folder / WEIGHTS_FOLDER)
        else:
            self._adapter.write_config(folder / WEIGHTS_FOLDER, self._job.model)

        def finish() -> Path:
            while held:
                save_tensors(*held.popitem())
            state.seal(folder, checksums)
            return folder

        return finish

    def restore(self, folder: Path) -> None:
        state = CheckpointState.read(folder)
        self.progress = state.progress
        if state.progress.step == 0:
            return
        with (
            read_folder(folder / WEIGHTS_FOLDER) as weights,
            read_folder(folder / OPTIMIZER_FOLDER) as stored,
        ):
            for name, parameter in self._trained.items():
                self._optimizer.write(parameter, stored.get(f"{name}.{MASTER}", weights[name])())
            self._idle_step()
            for name, parameter in self._trained.items():
                for moment in self._optimizer.moments(parameter):
                    self._optimizer.write(parameter, stored[f"{name}.{moment}"](), moment)
        if self.average:
            self.average.restore(folder)
        self._optimizer.set_step_count(state.progress.step)
        self._optimizer.set_loss_scale(state.loss_scale)

    def _optimizer_tensors(self) -> dict[str, Pending]:
        tensors = {}
        for name, parameter in self._trained.items():
            for moment, dtype in self._optimizer.moments(parameter).items():
                tensors[f"{name}.{moment}"] = self._pending(parameter, moment, dtype)
            if self._weight_dtype != torch.float32:
                tensors[f"{name}.{MASTER}"] = self._pending(parameter, None, torch.float32)
        return tensors

    def _pending(
        self, parameter: nn.Parameter, moment: Moment | None, dtype: torch.dtype
    ) -> Pending:
        read = partial(self._optimizer.read, parameter, moment)
        return Pending(element_count(parameter) * dtype.itemsize, lambda: read().to(dtype))

    def _write_model_config(self, folder: Path) -> None:
        model = self._engine.model
        config = copy.deepcopy(model.config)
        config.dtype = self._weight_dtype
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        vars(config).pop("quantization_config", None)
        config.save_pretrained(folder)
        if hasattr(config, "auto_map"):  # The model's own code.
            for file in folder_with_weights(self._job.model).glob("*.py"):
                shutil.copyfile(file, folder / file.name)
        # Its own save_pretrained refuses settings that many published models carry.
        model.generation_config.to_json_file(folder / "generation_config.json")
