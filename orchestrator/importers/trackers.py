"""The trackers that a job reports to, and their project."""

from pydantic import ValidationError

from orchestrator.config.tracking_section import TrackingSection
from orchestrator.importers.job import Job

KNOWN = ("tensorboard", "swanlab", "wandb", "mlflow")
SWANLAB_MODES = {"cloud": "online", "online": "online", "local": "local", "offline": "offline"}
# Axolotl turns a tracker on by its project, too.
NAMES = {
    "swanlab": {"project": "swanlab_project", "workspace": "swanlab_workspace"},
    "wandb": {"project": "wandb_project", "workspace": "wandb_entity"},
    "mlflow": {"project": "mlflow_experiment_name"},
}


def carry_trackers(job: Job) -> None:
    settings, environment = job.settings, job.environment
    asked = {name.lower() for name in settings.names("report_to")} - {"none"}
    if asked - set(KNOWN):
        settings.lose(
            "report_to", "raysft reports to TensorBoard, SwanLab, W&B and MLflow, if they are named"
        )
    asked |= {name for name in KNOWN if settings.flag(f"use_{name}")}
    if job.tool == "Axolotl":
        asked |= {name for name in ("wandb", "mlflow") if NAMES[name]["project"] in settings}
    job.put_if_set("tracking.tensorboard", bool(asked & {"tensorboard", "all"}))
    job.put_if_set("tracking.mlflow", "mlflow" in asked)
    if "swanlab" in asked:
        job.put_if_set(
            "tracking.swanlab", SWANLAB_MODES.get(settings.choice("swanlab_mode", "cloud"))
        )
    if "wandb" in asked:
        mode = settings.choice("wandb_mode") or str(environment.peek("WANDB_MODE") or "online")
        job.put_if_set(
            "tracking.wandb", {"online": mode, "offline": mode, "dryrun": "offline"}.get(mode)
        )
    for tracker, names in NAMES.items():
        for ours, key in names.items() if job.get(f"tracking.{tracker}") else ():
            holder, key = (settings, key) if key in settings else (environment, key.upper())
            if holder.is_known(key):
                try:
                    TrackingSection.model_validate({ours: holder.text(key)})
                    job.put(f"tracking.{ours}", holder.text(key))
                except ValidationError:
                    holder.lose(key, f"not a name that tracking.{ours} takes")
