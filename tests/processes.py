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
