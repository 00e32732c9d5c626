"""The worker side: given a job, a process group and something to report to, it trains or answers."""
