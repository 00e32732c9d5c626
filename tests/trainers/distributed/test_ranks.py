import subprocess
import sys

from tests.support.namespaces import ISOLATED, require_isolation

MEETING = """
import os, torch
from trainers.distributed.ranks import Ranks, join, network_store, open_listener

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
listener = open_listener("127.0.0.1")
port, rank = listener.getsockname()[1], 0 if os.fork() else 1
ranks = Ranks(rank, 2, 1, torch.device("cpu"))
join(ranks, network_store(ranks, "127.0.0.1", port, None if rank else listener))
names = ranks.gather(f"rank {rank}")
if rank == 0:
    print(names, os.wait()[1])
"""


def test_ranks_of_different_machines_meet_through_rank_0s_socket():
    require_isolation()  # torch asks the name server about its peers.
    done = subprocess.run(
        [*ISOLATED, sys.executable, "-c", MEETING], capture_output=True, text=True
    )
    assert done.stdout.endswith("['rank 0', 'rank 1'] 0\n"), done.stderr
