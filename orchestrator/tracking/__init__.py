"""Each tracker is fed by a process of its own that reads the run folder, so nothing that a tracker
does can reach training. A new one is added in `trackers/`."""

from orchestrator.tracking.processes import check_tracking, tracked

__all__ = ["check_tracking", "tracked"]
