"""Launches, from a process of their own, because their count patches the library."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_launches(on_a_cpu, keep):
    command = sys.executable, "-m", "bench.launches"
    for record in json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1])):
        keep("launches", record)
