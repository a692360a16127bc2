"""The package as pip installs it, used from outside the checkout."""

import pytest
from processes import ROOT, run

pytest.importorskip("hatchling")

PIP = "-m", "pip", "--disable-pip-version-check"
OFFLINE = "--quiet", "--no-deps", "--no-build-isolation", "--no-index"
SCRIPT = """
import numpy, cublas_grouped as cg
from cublas_grouped._cuda import compiler
assert "wgmma.mma_async" in compiler.source("hopper_gemm")
print(cg.__file__, cg.ragged_matmul(numpy.ones((3, 2)), numpy.ones((2, 2, 1)), [1, 2]).sum())
"""


def files_in(package):
    found = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package).as_posix() for path in found}


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_install_is_whole_and_runs(source, tmp_path):
    if source == "wheel":
        run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is no git checkout")
    site = tmp_path / "site"
    run(*PIP, "install", *OFFLINE, "--target", site, requirement, PYTHONPATH="")

    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"cublas_grouped"}
    installed = files_in(site / "cublas_grouped")
    assert {"py.typed", "_kernels/hopper/roles.cuh", "_kernels/blend.cu"} <= installed
    assert source == "git" or installed == files_in(ROOT / "cublas_grouped")
    outside = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert run("-c", SCRIPT, **outside) == f"{site}/cublas_grouped/__init__.py 6.0\n"
    assert "backend cpu" in run("-m", "cublas_grouped", "doctor", **outside)
