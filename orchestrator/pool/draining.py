"""Has Ray drain a node whose cloud has given notice, so that no new worker lands there."""

import subprocess
import sys

import ray

from orchestrator.pool.messages import SpotNotice

DRAIN_SECONDS = 60


def drain(notice: SpotNotice) -> str:
    """Gives what to tell the user. Ray has a command for this, and no function."""
    context, taken = ray.get_runtime_context(), f"The cloud is taking back {notice.host}"
    if notice.node_id == context.get_node_id():  # Ray would stop the node under the driver.
        return f"{taken}, where this command runs. Afterwards, the same command goes on."
    command = [
        *(sys.executable, "-P", "-m", "ray.scripts.scripts", "drain-node"),
        *("--address", context.gcs_address, "--node-id", notice.node_id),
        *("--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "spot notice"),
    ]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=DRAIN_SECONDS)
    except subprocess.TimeoutExpired:
        return f"{taken}, and Ray did not drain it within {DRAIN_SECONDS} s."
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        return f"{taken}, and Ray did not drain it: {cause}"
    return f"{taken}, so its workers move."
