"""`raysft doctor`: each node's facts and imports, what is wrong among them, and a small collective."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from orchestrator import events
from orchestrator.config.redaction import scrubbed
from orchestrator.config.schema import Config, ParallelSection
from orchestrator.diagnosis import worker_imports
from orchestrator.diagnosis.collectives import time_collectives
from orchestrator.diagnosis.node_facts import ImportOrder, node_facts, node_imports
from orchestrator.diagnosis.problems import find_problems
from orchestrator.diagnosis.worker_kinds import Node, one_of_each
from orchestrator.errors import InputError, RunFailed, first_line
from orchestrator.extras import naming_missing_extras
from orchestrator.pool.cluster import connected
from orchestrator.pool.inventory import NODE_ID, free_gpus, take_inventory
from orchestrator.pool.placement import selected_labels
from orchestrator.runs.output import lasting_output
from trainers.distributed import transport
from trainers.storage.stores import Store, StoreDown, StoreRefused

ANSWER_SECONDS, COLLECTIVE_BYTES = 90, 2**20
# Facts that are a library's error, which may hold a value of `env`.
QUOTING = {"error", "storage_problem", "cause"}


def examine(config: Config | None, wait_minutes: float | None = None) -> dict[str, Any]:
    """With a config, its model, engine, output, labels, network and env are the ones checked."""
    checks = _Checks(config)
    output = lasting_output(config) if config else None
    minutes = checks.parallel.wait_minutes if wait_minutes is None else wait_minutes
    with connected(verbose=events.verbose.get()), _probe_in(output) as probe:
        inventory = take_inventory()
        resource = inventory.training_resource(checks.parallel.device)
        with one_of_each(inventory, checks.labels, resource, minutes) as (up, unseen):
            nodes = checks.ask_nodes(up, probe, resource)
            collective = checks.try_collective()
    workers = [node for node in nodes if node["resources"][resource.lower()]]
    problems = find_problems(nodes, wants_rdma=bool(config and config.network == "rdma"))
    problems += [_unseen_problem(kind, minutes) for kind in unseen]
    if not workers and not unseen:
        labelled = "".join(f", labelled {key}={value}" for key, value in checks.labels.items())
        remedy = "Add one, or change parallel.device, parallel.labels or parallel.accelerator."
        problems.append(f"No node offers a {resource} to train on{labelled}. {remedy}")
    if len(workers) == 1 and (inventory.addable or inventory.unknown_growth):
        checks.warnings.append("The network between workers was not tried, as only one is up.")
    if inventory.unknown_growth:
        checks.warnings.append(
            "The cluster does not tell which kinds of worker it can add. Any kind that is not "
            "listed here was not examined."
        )
    if output is None:
        checks.warnings.append("Storage was not checked. Name a config to check its output.")
    return {
        "output": output and str(output),
        "nodes": nodes,
        "unseen": unseen,
        "collective": collective,
        "problems": problems + checks.problems,
        "warnings": checks.warnings,
    }


def features_for(config: Config | None, resource: str) -> tuple[list[str], list[str]]:
    """What a worker must be able to import, and what it must only if it is installed."""
    possible = worker_imports.ON_GPUS if resource == "GPU" else worker_imports.ON_CPUS
    if config is None:
        return ["train"], [name for name in possible if name != "train"]
    engine = config.parallel.engine
    quantizes = config.model.quantize or config.train.optimizer == "adamw_8bit"
    wanted = {"train", engine, f"{engine}-cpu", "qlora" if quantizes else "train"}
    taken_if_there = set(worker_imports.KERNELS)
    if engine == "auto":
        taken_if_there |= {"deepspeed", "megatron"}
    return [n for n in possible if n in wanted], [n for n in possible if n in taken_if_there]


class _Checks:
    def __init__(self, config: Config | None) -> None:
        self.parallel = config.parallel if config else ParallelSection()
        self.labels = selected_labels(self.parallel)
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self._config = config
        self._env = transport.SETTINGS[config.network] | config.env if config else {}

    def ask_nodes(self, up: list[Node], probe: str | None, resource: str) -> list[dict[str, Any]]:
        nodes = {node["NodeID"]: node for node in up}
        found = self._ask(node_facts, dict.fromkeys(nodes, (probe, self._env)), ANSWER_SECONDS)
        answering = [node for key, node in nodes.items() if "error" not in found[key]]
        for key, imports in self._import_on(answering, resource).items():
            found[key] |= imports if "error" in imports else {"imports": imports}
        return [
            {
                "address": node["NodeManagerAddress"],
                "resources": {n.lower(): node["Resources"].get(n, 0) for n in ("CPU", "GPU")},
                **self._scrubbed(found[key]),
            }
            for key, node in nodes.items()
        ]

    def try_collective(self) -> list[dict[str, Any]] | None:
        try:
            return time_collectives(
                self.labels, self._env, [COLLECTIVE_BYTES], rounds=3, device=self.parallel.device
            )
        except InputError as error:
            self.warnings.append(f"No collective was tried. {error}")
        except RunFailed as error:
            self.problems.append(f"The collective failed: {error}")
        return None

    def _import_on(self, nodes: list[Node], resource: str) -> dict[str, dict[str, Any]]:
        model_type, free = self._model_type(), free_gpus()
        needed, if_installed = features_for(self._config, resource)
        calls, seconds = {}, worker_imports.SECONDS
        for node in nodes:
            key, offered = node["NodeID"], node["Resources"].get(resource, 0)
            if offered:
                gpu = resource == "GPU" and free.get(key, 0) >= int(offered)
                order = ImportOrder(needed, if_installed, model_type, gpu)
                if resource == "GPU" and not gpu:
                    self.warnings.append(
                        f"Other jobs use the GPUs of {node['NodeManagerAddress']}, so its imports "
                        "were tried without them."
                    )
            elif key == ray.get_runtime_context().get_node_id():  # A driver builds the model too.
                order = ImportOrder(["train"], [], model_type, gpu=False)
            else:
                order = ImportOrder([], [], None, gpu=False)
            calls[key] = (order, self._env, seconds)
        events.say("Importing on each node what a worker imports ...")
        longest = ANSWER_SECONDS + seconds * len(needed + if_installed)
        return self._ask(node_imports, calls, longest)

    def _model_type(self) -> str | None:
        if self._config is None:
            return None
        try:
            with naming_missing_extras():
                from orchestrator.models.model import open_model

                return open_model(self._config).settings.get("model_type")
        except InputError as error:
            self.problems.append(str(error))
        except ImportError as error:
            self.problems.append(f"The model cannot be opened here: {first_line(error)}")
        return None

    def _ask(
        self, function: Callable[..., Any], calls: dict[str, Any], seconds: float
    ) -> dict[str, dict[str, Any]]:
        """By each node's id, the function's result there, or an `error`."""
        # Not reused, as it takes on the config's `env`.
        task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(function)
        asked = {
            node: task.options(label_selector={NODE_ID: node}).remote(*arguments)
            for node, arguments in calls.items()
        }
        if asked:
            ray.wait(list(asked.values()), num_returns=len(asked), timeout=seconds)
        found = {}
        for node, answer in asked.items():
            try:
                found[node] = ray.get(answer, timeout=0)
            except GetTimeoutError:
                ray.cancel(answer, force=True)
                found[node] = {"error": f"nothing came within {seconds:g} s."}
            except RayError as error:
                found[node] = {"error": first_line(getattr(error, "cause", error))}
        return found

    def _scrubbed(self, facts: dict[str, Any]) -> dict[str, Any]:
        for part in (facts, *facts.get("imports", {}).get("failures", ())):
            part |= {key: scrubbed(part[key], self._env) for key in part.keys() & QUOTING}
        return facts


def _unseen_problem(kind: str, minutes: float) -> str:
    if not minutes:
        return f"The pool can add {kind}, and none is up to examine. Leave out --wait-minutes 0."
    return (
        f"The autoscaler did not start {kind} within {minutes:g} minutes, so none was examined. "
        "`ray status` and the head's monitor.log tell why; --wait-minutes gives it longer."
    )


@contextmanager
def _probe_in(output: Path | str | None) -> Iterator[str | None]:
    if output is None:
        yield None
        return
    name = f".doctor-{uuid.uuid4().hex[:12]}"
    if isinstance(output, Path):
        try:
            (output / name).mkdir(parents=True)
        except OSError as error:
            raise InputError(f"output: cannot write to {output} ({error.strerror}).") from None
    try:
        yield f"{output}/{name}"
    finally:
        if isinstance(output, Path):
            shutil.rmtree(output / name, ignore_errors=True)
        else:
            with suppress(StoreDown, StoreRefused):
                Store(output, patience=0).delete_folder(name)
