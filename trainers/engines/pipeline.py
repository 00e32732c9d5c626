"""For answering with a model that one rank cannot hold: each keeps a run of its layers."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

from trainers.engines.base import Engine, Optimizer
from trainers.engines.pipeline_stage import Link, connect
from trainers.job import ModelSpec, OptimizerSpec
from trainers.modeling.loading import replace_parameters, shard_of, skeleton
from trainers.modeling.partial_model import load_layers
from trainers.storage.model_files import folder_with_weights


class PipelineEngine(Engine):
    link: Link | None = None
    """None on the last ranks, where they are too few for another copy."""

    def load(self, model: ModelSpec, unquantized: tuple[str, ...]) -> None:
        stages, ranks = self.spec.stages, self.ranks
        stage = ranks.rank % len(stages)
        members = range(ranks.rank - stage, ranks.rank - stage + len(stages))
        if members.stop > ranks.size:
            self.model = skeleton(folder_with_weights(model), model.trust_remote_code)
            return
        own = range(sum(stages[:stage]), sum(stages[: stage + 1]))
        cut = self._put_aside if self.spec.offload_parameters else None
        self.model, names = load_layers(
            model, self.dtype, ranks.device, own, unquantized=unquantized, cut=cut
        )
        layers = [self.model.get_submodule(name) for name in names]
        if cut:
            self._fetch_when_called(layers)
        self.link = Link(ranks.rank, members, ranks.device)
        connect(layers, self.link)

    def _put_aside(self, _name: str, parameter: nn.Parameter) -> torch.Tensor:
        if self.spec.nvme_path is None or self.spec.offload_parameters == "cpu":
            return parameter.data.to("cpu", copy=True)
        Path(self.spec.nvme_path).mkdir(parents=True, exist_ok=True)
        # The mapping outlives the file's name, so not even a killed worker leaves anything behind.
        with tempfile.NamedTemporaryFile(dir=self.spec.nvme_path) as file:
            mapped = torch.from_file(file.name, True, parameter.numel(), dtype=parameter.dtype)
        return mapped.view(parameter.shape).copy_(parameter.data)

    def _fetch_when_called(self, layers: list[nn.Module]) -> None:
        device = self.ranks.device
        replace_parameters(self.model, lambda p: nn.Parameter(shard_of(p), requires_grad=False))
        aside = [{p: p.data for p in layer.parameters()} for layer in layers]
        for parameter in set(self.model.parameters()).difference(*aside):
            parameter.data = parameter.data.to(device)

        def place(held: dict[nn.Parameter, torch.Tensor], fetch: bool, *_: object) -> None:
            for parameter, tensor in held.items():
                parameter.data = tensor.to(device) if fetch else tensor

        for layer, held in zip(layers, aside, strict=True):
            layer.register_forward_pre_hook(partial(place, held, True))
            layer.register_forward_hook(partial(place, held, False))

    def optimizer(self, trained: Sequence[nn.Parameter], spec: OptimizerSpec) -> Optimizer:
        raise TypeError("A pipeline only answers.")
