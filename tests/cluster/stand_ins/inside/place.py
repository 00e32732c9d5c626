"""For each number of GPUs in turn, prints on how many nodes raysft places it, or why it refuses."""

import math
import sys

from orchestrator import InputError
from orchestrator.config.schema import ParallelSection
from orchestrator.planning.layout import Layout
from orchestrator.pool.cluster import connected
from orchestrator.pool.inventory import take_inventory
from orchestrator.pool.placement import find_nodes, make_request

accelerator, *sizes = sys.argv[1:]
with connected(verbose=False) as private:
    assert not private
    for size in map(int, sizes):
        try:
            parallel = ParallelSection(accelerator=accelerator)
            request = make_request(Layout(size), parallel, take_inventory())
            nodes = find_nodes(request, math.inf, lambda: 1)
            print(f"{size} placed on {len(set(nodes))}", flush=True)
        except InputError as error:
            print(f"{size} refused: {error}", flush=True)
