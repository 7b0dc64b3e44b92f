"""Installing outside the checkout, with and without a compiler. pip needs its package index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.end_to_end


def run(*command, cwd, **environment):
    words = [str(word) for word in command]
    return subprocess.check_output(words, cwd=cwd, env=os.environ | environment, text=True)


@pytest.fixture(scope="module", autouse=True)
def _package_index():
    pip = sys.executable, "-m", "pip", "index", "versions", "--retries=1", "--timeout=10"
    if subprocess.run([*pip, "pybind11"], capture_output=True).returncode:
        pytest.skip("needs pip's package index, for the build's requirements")


@pytest.fixture
def source(tmp_path):
    """The project as a fresh clone has it."""
    folder = tmp_path / "source"
    litter = shutil.ignore_patterns("__pycache__", "*.so")
    for name in ("dudley_fast", "csrc"):
        shutil.copytree(ROOT / name, folder / name, ignore=litter)
    for name in ("pyproject.toml", "setup.py", "CMakeLists.txt", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def install_and_train(requirement, tmp_path, **environment):
    site = tmp_path / "site"
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-cache-dir"
    run(*pip, "--target", site, requirement, cwd=tmp_path, **environment)
    where = "import dudley_fast; print(dudley_fast.__file__)"
    assert run(sys.executable, "-c", where, cwd=tmp_path, PYTHONPATH=str(site)).startswith(
        str(site)
    )
    printed = run(
        site / "bin/dudley-fast", "train", "--steps", 2, cwd=tmp_path, PYTHONPATH=str(site)
    )
    assert "Parzen score" in printed
    assert (tmp_path / "runs/shapes/samples-000002.png").exists()
    return sorted(site.glob("dudley_fast/*.so"))


def test_a_wheel_built_from_the_sdist(source, tmp_path):
    pytest.importorskip("build.__main__")
    run(sys.executable, "-m", "build", cwd=source, CUDAARCHS="90")
    (wheel,) = source.glob("dist/*.whl")
    extensions = install_and_train(wheel, tmp_path)
    names = [library.name.partition(".")[0] for library in extensions]
    assert names == (["_C", "_cpu"] if shutil.which("nvcc") else ["_cpu"])
    for library in extensions:
        linked = run("ldd", library, cwd=tmp_path)
        assert not any(name in linked for name in ("libtorch", "libc10", "libcuda"))
    if shutil.which("nvcc"):
        assert run(sys.executable, "-c", "import _C; print(_C.probe(0))", cwd=library.parent)


def test_a_git_url_where_no_compiler_works(source, tmp_path):
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Add the project"]):
        run("git", *words, cwd=source)
    broken = dict.fromkeys(("CC", "CXX", "CUDACXX"), shutil.which("false"))
    assert not install_and_train(f"git+{source.as_uri()}", tmp_path, **broken)
