"""One file that says how right and how fast we are on a card. It names no user, host or path."""

import json
import platform
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from .. import __version__
from .._core.dtypes import BY_NAME, FLOAT32
from .._cuda import install
from .._cuda.device import current_device, probe
from .._quant.formats import BLOCKS
from . import doctor, timing, work

# Of the largest result. The loop rounds too.
_TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "tf32": 3e-3, "float64": 1e-12}
_SINGLE_TOLERANCE = 1e-4

_Case = tuple[
    str, Callable[..., work.Work]
]  # a type, and what makes the work from a library and it


def cases() -> Iterator[_Case]:
    """Yields the cases of the survey. None takes much more than 1 GiB."""
    training = partial(work.ragged, sizes=work.dealt(16384, 16), k=2048, n=1536)
    decoding = partial(work.ragged, sizes=work.dealt(64, 32), k=2048, n=1536, rounds_weights=True)
    graph = partial(work.ragged, sizes=work.dealt(100_000, 20), k=64, n=64)
    shapes = [(8 + 37 * i % 200, 8 + 59 * i % 200, 8 + 83 * i % 200) for i in range(64)]
    yield from (("bfloat16", partial(training, form=form)) for form in ("nn", "nt", "wgrad"))
    yield from (("bfloat16", partial(decoding, format=format)) for format in BLOCKS)
    yield from ((dtype, graph) for dtype in ("float16", "tf32", "float32"))
    for dtype in "float16", "float32", "float64", "complex64":
        yield dtype, partial(work.listed, shapes=shapes)
    for tokens in 16, 4096:
        yield "bfloat16", partial(work.layer, tokens=tokens, groups=16, hidden=2048, inner=768)


def write(path: Path) -> Iterator[str]:
    """Runs all cases into a new file, and yields a line for each that has gone wrong."""
    if path.exists() or not path.parent.is_dir():  # before minutes of work
        raise ValueError(f"--report {path} must be a new file in a folder that exists.")
    report = {
        "card": _card(),
        "versions": _versions(),
        "cases": [_measure_case(*x) for x in cases()],
    }
    with path.open("x") as file:
        file.write(json.dumps(report, indent=1) + "\n")
    for case in report["cases"]:
        wrong = [name for name, call in case["calls"].items() if not call["is_right"]]
        if problem := case.get("failure") or (wrong and f"wrong on {'; '.join(wrong)}"):
            yield f"{case['title']}, {case['dtype']}: {problem}"
    yield f"Wrote {len(report['cases'])} cases to {path}."


def _card() -> Any:
    device = probe(current_device())
    return {
        "name": device.name,
        "compute_capability": install.dotted(device.compute_capability),
        "multiprocessors": device.multiprocessors,
        "shared_bytes": device.multiprocessor_shared_bytes,
    }


def _versions() -> Any:
    found = {"driver": install.driver(), "cuBLAS": install.cublas(), "NVRTC": install.nvrtc()}
    return {
        "cublas_grouped": __version__,
        "python": platform.python_version(),
        **{name: each.version and install.dotted(each.version) for name, each in found.items()},
        "packages": doctor.packages(),
    }


def _measure_case(dtype: str, make: Callable[..., work.Work]) -> Any:
    """Runs one case.

    A failure is what we most want to hear of, so it is recorded and the next case runs.
    """
    case: dict[str, Any] = {"title": getattr(make, "func", make).__name__, "dtype": dtype}
    try:
        given = make(timing.array_library(), BY_NAME.get(dtype, FLOAT32))
        case["title"] = given.title
        timing.progress(f"{given.title}, {dtype}")
        seconds, errors, refused = timing.check_and_time(
            given, "tf32" if dtype == "tf32" else "highest"
        )
    except (MemoryError, RuntimeError) as error:
        return case | {"calls": {}, "failure": f"{type(error).__name__}: {error}"}
    calls = {
        name: {
            "microseconds": round(seconds[name] * 1e6, 1),
            "loop_over_this": round(seconds["loop"] / seconds[name], 2),
            "error": f"{error:.1e}",  # JSON has no NaN
            "is_right": error <= _TOLERANCES.get(dtype, _SINGLE_TOLERANCE),
        }
        for name, error in errors.items()
    }
    return case | {"calls": calls, "refused": refused}
