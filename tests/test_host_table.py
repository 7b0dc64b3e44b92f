"""The table of host times, for its smallest step."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.compiles
@pytest.mark.skipif(torch.cuda.is_available(), reason="the stub cannot replace a real driver")
def test_a_layer_reaches_the_stub_and_no_stand_in_is_counted(tmp_path):
    command = (
        sys.executable,
        "-m",
        "bench.host",
        "--only=layer",
        "--profile",
        "--out",
        tmp_path / "o",
    )
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment)
    record = json.loads((tmp_path / "o").read_text())[0]
    assert (record["back_end"], record["functions"], record["preparing"]) == (
        "GPU, on the stub",
        1,
        1,
    )
    assert record["launches"] == 6  # prepare, forward, the mask, both gradients, project
    assert b"steps.py" in printed
    assert not any(name in printed for name in (b"mock.py", b"idle_gpu.py", b"pretend"))
