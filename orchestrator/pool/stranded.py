"""Ends a start that has lost a node. Ray Train would wait for ever, and hold the other nodes.

Ray has no public way to end an actor without its handle. Its private one is used only here.
"""

import ray
from ray.util.placement_group import PlacementGroup

from orchestrator.pool.messages import GroupShape

ANSWER_SECONDS = 10


def remove_stranded_group(shape: GroupShape, older: set[str]) -> None:
    """Ray Train does not tell which placement group is its own. Any of this job's that has the same
    shape and has lost a node is of no more use."""
    job = ray.get_runtime_context().get_job_id()
    for key, group in ray.util.placement_group_table().items():
        alike = [shape.resources.keys()] * shape.workers == [
            bundle.keys() for bundle in group["bundles"].values()
        ]
        if key.endswith(job) and key not in older and alike:
            if group["state"] == "RESCHEDULING":
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))
            elif group["state"] == "REMOVED":
                _end_unplaced_actors(key)


def _end_unplaced_actors(group: str) -> None:
    """One that was meant for the lost node outlives its group, and Ray Train goes on waiting for it."""
    from ray._private.gcs_utils import create_gcs_channel
    from ray.core.generated import gcs_service_pb2 as requests
    from ray.core.generated.gcs_service_pb2_grpc import ActorInfoGcsServiceStub

    with create_gcs_channel(ray.get_runtime_context().gcs_address) as channel:
        service = ActorInfoGcsServiceStub(channel)
        unplaced = requests.GetAllActorInfoRequest(filters={"state": "PENDING_CREATION"})
        for actor in service.GetAllActorInfo(unplaced, ANSWER_SECONDS).actor_table_data:
            if actor.placement_group_id.hex() == group:
                order = {"actor_id": actor.actor_id, "force_kill": True, "no_restart": True}
                service.KillActorViaGcs(requests.KillActorViaGcsRequest(**order), ANSWER_SECONDS)
