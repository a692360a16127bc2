"""The training examples and the notebook. Each takes the GPU if there is one."""

import json
import re
import socket

import pytest
from processes import ROOT, python, run


def only(device):
    return {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"} if device == "cpu" else {}


def assert_learns(output):
    losses = re.findall(r"loss (\S+)", output)
    assert float(losses[-1]) < float(losses[0]) / 3


@pytest.mark.parametrize("example", ["moe_torch", "moe_jax", "expert_parallel_jax"])
@pytest.mark.slow
def test_a_layer_learns(example, device):
    pytest.importorskip(example.rpartition("_")[2])
    assert_learns(run(f"examples/{example}.py", **only(device)))


def test_conjugate_gradients_converge(device):
    output = run("examples/conjugate_gradients.py", **only(device))
    assert ("No usable GPU" in output) == (device == "cpu")
    assert float(output.split()[-1]) < 1e-8


@pytest.mark.gpu("portable")
def test_a_decode_step_in_a_graph():
    pytest.importorskip("torch")
    assert run("examples/decode_graph.py").count("matches") == 5


@pytest.mark.slow
def test_experts_sharded_over_ranks(device):
    """Two gloo ranks on loopback, or NCCL with the one GPU that there is sure to be."""
    pytest.importorskip("torch", "2.11")
    ranks = 2 if device == "cpu" else 1
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    output = run(
        "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1",
        f"--master-port={port}", "examples/expert_parallel.py",
        GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", **only(device),
    )  # fmt: skip
    assert_learns(output)


@pytest.mark.slow
def test_the_notebook_runs(device):
    pytest.importorskip("matplotlib")
    notebook = json.loads((ROOT / "examples/microbenchmarks.ipynb").read_text())["cells"]
    cells = ["".join(cell["source"]) for cell in notebook if cell["cell_type"] == "code"]
    count = "print([len(plt.figure(n).axes[0].get_lines()) for n in plt.get_fignums()])"
    output = python("\n".join([*cells, count]), MPLBACKEND="agg", **only(device))
    curves = json.loads(output.splitlines()[-1])
    assert output.startswith("CPU" if device == "cpu" else "NVIDIA")
    assert len(curves) == 5 and min(curves) >= (2 if device == "cpu" else 3)
