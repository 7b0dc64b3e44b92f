"""Host times, from a process of their own, because the stub driver stays once it is loaded."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.skipif(
    not (shutil.which("g++") and find_spec("triton")), reason="needs g++ and Triton"
)
def test_host_time(on_a_cpu, keep, tmp_path):
    command = sys.executable, "-m", "bench.host", "--out", tmp_path / "host.json"
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    for record in json.loads((tmp_path / "host.json").read_text()):
        keep("host", record)
