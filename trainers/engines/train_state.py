"""All that one job trains and keeps. A frozen base can serve several of these."""

from trainers.engines.base import Engine
from trainers.job import TrainJob
from trainers.modeling.adapter import Adapter
from trainers.modeling.module_map import ModuleMap, is_within
from trainers.schedule import Progress


class TrainState:
    """An adapter, or else the whole model, with its own optimizer, clipping and progress.

    It is made on a base with no adapter on it, and leaves its own there.
    """

    def __init__(self, job: TrainJob, engine: Engine, module_map: ModuleMap) -> None:
        model = engine.model
        self.adapter: Adapter | None = None
        if job.lora is not None:
            self.adapter = Adapter(model, job.lora, job.seed, engine.ranks.device, engine.read)
        else:
            frozen = module_map.other_towers + ([] if job.train_router else module_map.routers)
            for name, weight in model.named_parameters():
                weight.requires_grad_(weight.is_floating_point() and not is_within(name, frozen))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = engine.optimizer(trained, job.optimizer)
        self.progress = Progress()

    def close(self) -> None:
        self.optimizer.close()
        if self.adapter is not None:
            self.adapter.remove()
