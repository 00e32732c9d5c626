import subprocess
import sys

import pytest

from trainers.kernels.matmul import HAS_MKL_AND_ONEDNN


@pytest.mark.skipif(not HAS_MKL_AND_ONEDNN, reason="this torch lacks MKL or oneDNN")
def test_products_of_ever_new_lengths_do_not_fill_the_memory():
    script = """
import psutil, torch
from trainers.kernels.matmul import linear
weight, sizes = torch.ones(256, 256), []
for rows in range(800, 100, -1):
    linear(torch.ones(rows, 256), weight)
    sizes.append(psutil.Process().memory_info().rss)
print(sizes[-1] - sizes[200])
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 40 * 2**20
