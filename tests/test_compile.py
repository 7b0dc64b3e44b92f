"""The full-size kernels through the real compilers, for GPUs that need not be here."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .support.compiler import SHARED_MEMORY

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.compiles


def compile_report(architecture, task, arithmetic):
    """Also checks what every kernel must meet."""
    command = [
        sys.executable,
        "-m",
        "tests.support.compile_report",
        str(architecture),
        task,
        arithmetic,
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    report = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    assert report["kernels"]
    for kernel in report["kernels"]:
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= SHARED_MEMORY[architecture], kernel
        assert not any(opcode.startswith(("ATOM", "RED")) for opcode in kernel.get("opcodes", ()))
    return report


def assert_on_tensor_cores(kernel):
    assert "HGMMA" in kernel["opcodes"], kernel
    assert any(re.fullmatch(r"LDGSTS.*\.128", opcode) for opcode in kernel["opcodes"]), kernel


def architectures(*always):
    slow = pytest.mark.exhaustive
    return [pytest.param(each, marks=[] if each in always else slow) for each in SHARED_MEMORY]


def is_middle_layer(kernel):
    return tuple(kernel.get("channels", ())) in ((32, 64), (64, 128), (128, 256))


@pytest.mark.parametrize("architecture", [80, 89, 120])
@pytest.mark.parametrize("arithmetic", ["tf32", "bf16"])
def test_the_critic_step_compiles(architecture, arithmetic):
    assert len(compile_report(architecture, "step", arithmetic)["critic step"]) <= 40


@pytest.mark.parametrize("architecture", architectures(90))
@pytest.mark.parametrize("arithmetic", ["tf32", "bf16"])
def test_the_whole_iteration_compiles_into_few_launches(architecture, arithmetic):
    # On meta tensors any read by the host raises, so this also shows that nothing syncs.
    report = compile_report(architecture, "iteration", arithmetic)
    assert len(report["critic step"]) <= 40, report["critic step"]
    assert len(report["iteration"]) <= 100, report["iteration"]
    assert len(report["eager"]) > 200
    middle = list(filter(is_middle_layer, report["kernels"]))
    assert len(middle) >= 3 * 4
    if architecture == 90:
        for kernel in middle:
            assert_on_tensor_cores(kernel)


@pytest.mark.parametrize("architecture", architectures(90))
@pytest.mark.parametrize("arithmetic", ["tf32", "bf16", "ieee"])
def test_every_tile_compiles(architecture, arithmetic):
    kernels = compile_report(architecture, "tiles", arithmetic)["kernels"]
    convs = [kernel for kernel in kernels if kernel["name"].startswith("conv")]
    assert len(convs) >= 6
    if architecture == 90 and arithmetic != "ieee":
        for kernel in convs:
            assert_on_tensor_cores(kernel)


def test_odd_shapes_wide_offsets_and_every_bound_compile():
    assert len(compile_report(90, "odd_shapes", "fp16")["kernels"]) > 20


def test_batches_1_to_64_cause_few_compiles():
    compiled = compile_report(80, "batches", "bf16")["compiled"]
    assert compiled[-1] <= compiled[0] + 12
    assert len(set(compiled)) <= 6  # batch sizes that compile anything


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_the_cuda_kernels_compile_without_spills(tmp_path):
    known = subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split()
    wanted = [number for number in (80, 86, 89, 90, 100, 120) if f"sm_{number}" in known]
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in wanted]
    command = [
        "nvcc",
        "-std=c++17",
        "-O3",
        "-Xptxas=-v",
        *targets,
        "-c",
        ROOT / "csrc/cuda/launch.cu",
    ]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert usage == [("0", "0")] * 2 * len(wanted)
    assert "warning" not in log


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests use the real launcher")
def test_tritons_real_launcher_passes_the_right_parameters(tmp_path):
    command = [sys.executable, "-m", "tests.support.real_launcher", tmp_path]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    assert int(subprocess.check_output(command, cwd=ROOT, env=environment)) >= 20
