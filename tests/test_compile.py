"""The full-size kernels through the real compilers, for GPUs that need not be here."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .support import machine_code
from .support.compiler import SHARED_MEMORY

ROOT = Path(__file__).parents[1]
# What one of Hopper's multiprocessors has. Each block also takes 1 KiB of the shared memory.
HOPPER_REGISTERS, HOPPER_SHARED = 65_536, 233_472

pytestmark = pytest.mark.compiles


@pytest.fixture(params=["installed", "older"])
def triton_folder(request):
    folder = request.config.getoption("--older-triton")
    if request.param == "older" and folder is None:
        pytest.skip("needs Triton 3.6: pass --older-triton FOLDER")
    return folder if request.param == "older" else None


def report_of(triton_folder, module, *arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    if triton_folder:
        environment["PYTHONPATH"] = triton_folder
    command = sys.executable, "-m", f"tests.support.{module}", *arguments
    report = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    assert not triton_folder or report["triton"].startswith("3.6.")
    return report


def compile_only(architecture, task, arithmetic, triton_folder=None):
    report = report_of(triton_folder, "compile_report", str(architecture), task, arithmetic)
    assert report["kernels"]
    return report


def compile_report(architecture, *options):
    """Also checks what every kernel must meet."""
    report = compile_only(architecture, *options)
    for kernel in report["kernels"]:
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= SHARED_MEMORY[architecture], kernel
        if architecture == 90 and kernel["name"].startswith("conv"):
            assert kernel["races"] == kernel["from_registers"] == 0, kernel
            assert not any(re.match(r"ATOM|REDG?\b", name) for name in kernel["opcodes"]), kernel
    return report


def assert_on_tensor_cores(kernel):
    # Hopper's own instruction takes four warps and 64 rows.
    tile = kernel["tile"]
    wanted = "HGMMA" if tile["warps"] >= 4 and tile["rows"] >= 64 else "HMMA"
    assert any(opcode.startswith(wanted) for opcode in kernel["opcodes"]), kernel
    # It reads TF32 only along the sum, so the weight gradient copies value by value, transposing.
    transposes = "weight" in kernel["name"] and any(
        re.fullmatch(r"HGMMA.*TF32", opcode) for opcode in kernel["opcodes"]
    )
    copy = r"LDGSTS\.E" if transposes else r"LDGSTS.*\.128"
    assert any(re.fullmatch(copy, opcode) for opcode in kernel["opcodes"]), kernel


def is_middle_layer(kernel):
    return tuple(kernel.get("channels", ())) in ((32, 64), (64, 128), (128, 256))


def convs_in(report):
    return [kernel for kernel in report["kernels"] if kernel["name"].startswith("conv")]


@pytest.mark.parametrize("architecture", [80, 89, 120])
@pytest.mark.parametrize("arithmetic", ["tf32", "bf16"])
def test_the_critic_step_compiles(architecture, arithmetic):
    assert len(compile_report(architecture, "step", arithmetic)["critic step"]) <= 40


@pytest.mark.parametrize("arithmetic", ["tf32", "bf16"])
def test_the_whole_iteration_is_few_lean_launches(arithmetic, triton_folder):
    # On meta tensors any read by the host raises, so this also shows that nothing syncs.
    report = compile_report(90, "iteration", arithmetic, triton_folder)
    assert len(report["critic step"]) <= 40, report["critic step"]
    assert len(report["iteration"]) <= 100, report["iteration"]
    assert len(report["eager"]) > 200
    middle = list(filter(is_middle_layer, report["kernels"]))
    assert len(middle) >= 3 * 4
    for kernel in middle:
        assert_on_tensor_cores(kernel)

    loops = [k["per_hgmma"] for k in report["kernels of the critic step"] if k.get("per_hgmma")]
    assert len(loops) >= 3 * 4
    assert statistics.median(loops) <= 45
    convs = report["convs of the iteration"]
    assert len(convs) > 50
    assert not [conv for conv in convs if conv["steps"] > 16 and conv["blocks"] < 64]


@pytest.mark.parametrize(("arithmetic", "weight_grad_limit"), [("tf32", 65), ("bf16", 45)])
def test_hoppers_tiles_have_lean_loops(arithmetic, weight_grad_limit, triton_folder):
    convs = convs_in(compile_report(90, "tiles", arithmetic, triton_folder))
    for kernel in convs:
        assert_on_tensor_cores(kernel)
    large = [k for k in convs if k["tile"]["rows"] * k["tile"]["columns"] >= 128 * 128]
    assert sorted(kernel["tile"]["rows"] for kernel in large) == [128] * 4 + [256] * 4
    for kernel in large:
        assert kernel["per_hgmma"] <= (weight_grad_limit if "weight" in kernel["name"] else 38)
        if kernel["tile"]["rows"] == 128:
            assert 2 * kernel["registers"] * 32 * kernel["tile"]["warps"] <= HOPPER_REGISTERS
            assert 2 * (kernel["shared"] + 1024) <= HOPPER_SHARED


def test_the_normalisations_compile(triton_folder):
    names = {k["name"] for k in compile_report(90, "norms", "bf16", triton_folder)["kernels"]}
    assert {"norm_sums_kernel", "normalise_tangent_kernel"} < names


def test_every_tile_compiles_without_tensor_cores():
    assert len(convs_in(compile_report(90, "tiles", "ieee"))) >= 6


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", [80, 89, 120])
@pytest.mark.parametrize("arithmetic", ["tf32", "bf16", "ieee"])
@pytest.mark.parametrize("task", ["tiles", "iteration"])
def test_everything_compiles_for_the_other_architectures(architecture, task, arithmetic):
    assert len(convs_in(compile_report(architecture, task, arithmetic))) >= 6


def test_the_audit_finds_the_race_that_rounding_in_the_loop_causes(triton_folder):
    report = compile_only(90, "planted_race", "tf32", triton_folder)
    (kernel,) = report["kernels"]
    assert kernel["from_registers"] > 0
    if report["triton"].startswith("3.6."):  # later versions wait after each HGMMA
        assert kernel["races"] > 0


@pytest.mark.parametrize(("groups_left", "races"), [(0, []), (1, [0x00])])
def test_the_audit_follows_a_register_around_a_loop(groups_left, races):
    listing = f"""
        /*0000*/ LDSM.16.M88.4 R4, [R2] ;
        /*0010*/ HGMMA.64x128x8.F32.TF32 R24, R4, gdesc[UR4], R24, gsb0 ;
        /*0020*/ WARPGROUP.DEPBAR.LE gsb0, {groups_left:#x} ;
        /*0030*/ @P0 BRA 0x0 ;
        /*0040*/ EXIT ;
    """
    code = machine_code.parse(listing)
    assert machine_code.races(code) == races
    assert len(machine_code.main_loop(code)) == 4


def test_odd_shapes_wide_offsets_and_every_bound_compile():
    assert len(compile_report(90, "odd_shapes", "fp16")["kernels"]) > 20


@pytest.mark.parametrize("arithmetic", ["bf16", pytest.param("tf32", marks=pytest.mark.exhaustive)])
def test_blurs_and_modulations_compile(arithmetic, triton_folder):
    kernels = compile_report(90, "image_steps", arithmetic, triton_folder)["kernels"]
    names = "resample", "modulate", "modulate_backward", "demodulate", "demodulate_backward"
    assert {kernel["name"] for kernel in kernels} == {f"{name}_kernel" for name in names}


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


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stub would stand beside a real driver")
def test_a_replayed_launch_hands_the_driver_what_the_jit_does(triton_folder):
    assert report_of(triton_folder, "replayed_launches")["compared"] > 100


@pytest.mark.end_to_end
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests use the real driver")
def test_the_training_command_reaches_the_driver_on_its_tuned_path(tmp_path, pytestconfig):
    mnist = pytestconfig.getoption("--mnist")
    stand_in = sys.executable, "-m", "tests.support.pretend_gpu", "stub"
    training = (
        "dudley_fast",
        "train",
        *([mnist] if mnist else []),
        "--steps=6",
        f"--out={tmp_path}/run",
    )
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONWARNINGS": "error:dudley_fast"}
    printed = subprocess.check_output([*stand_in, *training], cwd=ROOT, env=environment, text=True)
    assert json.loads((tmp_path / "run/summary.json").read_text())["steps"] == 6
    counts = json.loads(printed.splitlines()[-1])
    assert counts["compiled ahead"] > 50
    assert counts["convs compiled late"] == 0
    assert counts["native launches"] > 0
    for name in ("forward", "input_grad", "weight_grad"):
        assert counts["in the graph"][f"conv_{name}_kernel"] >= 10
