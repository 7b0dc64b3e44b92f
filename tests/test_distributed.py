"""DistributedDataParallel and sharding, on two gloo processes over loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("program", ["ranks", "sharded_ranks"])
def test_two_processes_give_the_gradients_of_one_on_the_joined_batch(program, tmp_path):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", f"tests.support.{program}", str(rank), tmp_path],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
