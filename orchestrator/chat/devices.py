"""Where `chat` puts a model: on one device, or layer by layer on this machine's GPUs."""

import torch

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.models.model import Model
from orchestrator.planning.adapter import lora_spec
from orchestrator.planning.generation.plan import plan_generation
from orchestrator.planning.hardware import GIB, Hardware
from orchestrator.planning.shape import shape_of

CONVERSATION_TOKENS = 8192


def local_devices(config: Config) -> list[torch.device]:
    on_gpu = config.parallel.device != "cpu" and torch.cuda.is_available()
    count = torch.cuda.device_count() if on_gpu else 0
    return [torch.device("cuda", index) for index in range(count)] or [torch.device("cpu")]


def free_gib(device: torch.device) -> float:
    return torch.cuda.mem_get_info(device)[0] / GIB


def spread(
    config: Config, model: Model, devices: list[torch.device], models: int, max_new_tokens: int
) -> tuple[int, ...]:
    """The layers on each of the fewest devices that hold so many models and a long conversation."""
    if len(devices) == 1:
        return ()
    with events.muted():
        lora = lora_spec(config, model)
    plan = plan_generation(
        config.model_copy(update={"parallel": type(config.parallel)()}),
        shape_of(model.skeleton, lora),
        Hardware(min(map(free_gib, devices)) / models),
        min(CONVERSATION_TOKENS, model.positions or CONVERSATION_TOKENS),
        max_new_tokens=max_new_tokens,
        prompts=1,
        workers=len(devices),
    )
    if plan.ranks_per_copy > 1:
        events.say(f"The model's layers are spread over {plan.ranks_per_copy} GPUs.", "faint")
    return plan.stages
