"""SwanLab and TensorBoard. Each is fed by a process of its own that follows the run folder, so
nothing that a tracker does can reach training."""

from orchestrator.tracking.followers import check_tracking, tracked

__all__ = ["check_tracking", "tracked"]
