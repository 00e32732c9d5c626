"""Ray: the cluster, and the worker groups on it that take jobs."""
