"""Runs Python in a fresh process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start(*arguments, cwd=ROOT, **environment):
    inherited = filter(None, [os.environ.get("PYTHONPATH")])  # such as another transformers
    paths = os.pathsep.join(map(str, [ROOT, ROOT / "tests", *inherited]))
    environment = os.environ | {"PYTHONPATH": paths} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], cwd=cwd, env=environment, **pipes)


def output_of(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def run(*arguments, **environment):
    return output_of(start(*arguments, **environment))


def python(script, without=(), **environment):
    """Runs `script` where the modules `without` cannot be imported."""
    prelude = f"import sys; sys.modules.update(dict.fromkeys({list(without)}))\n"
    return run("-c", prelude + script, **environment)


def on_ranks(count, *arguments):
    """Runs Python once for each rank of a group on the CPU, which talk over the loopback."""
    shared = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(count)}
    ranks = [start(*arguments, RANK=str(i), LOCAL_RANK=str(i), **shared) for i in range(count)]
    try:
        results = [rank.communicate(timeout=300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert not any(rank.returncode for rank in ranks), "\n".join(errors for _, errors in results)
