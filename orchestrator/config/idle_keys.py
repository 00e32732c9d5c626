"""Keys that are set, and do nothing because of another. An override may have switched that off."""

from orchestrator.config.schema import Config
from orchestrator.config.values import Section


def idle_key_warnings(config: Config) -> list[str]:
    data, sweep, tracking = config.data, config.sweep, config.tracking
    idle = []
    if not (data.test or data.test_fraction):
        idle.append((_changed("blind_test", config.blind_test), "there is no data.test"))
    if not config.paired:
        idle.append((_changed("train", config.train, "beta"), "train.objective is sft"))
    if (schedule := config.train.schedule) != "wsd":
        unused = ["decay", *["min_lr_ratio"] * (schedule == "constant")]
        idle.append((_changed("train", config.train, *unused), f"train.schedule is {schedule}"))
    if data.validation:
        idle.append((_changed("data", data, "validation_fraction"), "data.validation is given"))
    elif not config.validates:
        idle.append((_changed("data", data, "validation_fraction"), "train.eval_every is never"))
    if not any(getattr(source, "weight", None) for source in data.train):
        idle.append((_changed("data", data, "mix"), "no source has a weight"))
    if not tracking.swanlab:
        unused = ["project"] * (not (tracking.wandb or tracking.mlflow)) + ["workspace"] * (
            not tracking.wandb
        )
        keys = _changed("tracking", tracking, *unused, "host")
        idle.append((keys, "tracking.swanlab is off"))
    if sweep and not sweep.prune:
        keys = _changed("sweep", sweep, "first_rung", "reduction", "scheduler")
        idle.append((keys, "sweep.prune is off"))
    elif sweep and not sweep.space:
        idle.append((_changed("sweep", sweep, "reduction", "scheduler"), "there is no sweep.space"))
    return [f"Ignored, as {reason}: {', '.join(keys)}." for keys, reason in idle if keys]


def _changed(name: str, section: Section, *among: str) -> list[str]:
    changed = section.model_dump(exclude_defaults=True)
    return [f"{name}.{key}" for key in changed if key in among or not among]
