"""Times the user's own product on every backend and as a plain loop."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from .._core.dtypes import BY_NAME, COMPLEX, FLOAT32
from .._quant.formats import BLOCKS
from . import survey, timing, work


def _integers(text: str, separator: str = ",") -> list[int]:
    parts = text.split(separator)
    if not all(part.strip().isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not made of whole numbers from 0 up")
    return list(map(int, parts))


def _positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _shape(text: str) -> list[int]:
    if len(shape := _integers(text, "x")) != 3:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form MxNxK")
    return shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dtype", choices=[*BY_NAME, "tf32"], default="float32", help="(default: %(default)s)")
    add = parser.add_argument_group("ragged_matmul, from k to n features").add_argument
    add("--groups", type=_positive, default=8, help="(default: %(default)s)")
    add("--rows", type=_positive, default=2048, help="in all, dealt at random (%(default)s)")
    add("--sizes", type=_integers, metavar="A,B,...", help="in place of --groups and --rows")
    add("--k", type=_positive, default=512, help="(default: %(default)s)")
    add("--n", type=_positive, default=512, help="(default: %(default)s)")
    add(
        "--form",
        choices=("nn", "nt", "wgrad"),
        default="nn",
        help="weights stored (G, k, n) or (G, n, k), or their gradient (default: %(default)s)",
    )
    add("--quantize", choices=BLOCKS, help="also time the weights in this format")
    add = parser.add_argument_group("grouped_gemm, in place of those").add_argument
    add("--shapes", type=_shape, nargs="+", metavar="MxNxK", help="one for each pair")
    add = parser.add_argument_group("a fixed set of calls, in place of all those").add_argument
    add(
        "--report",
        type=Path,
        nargs="?",
        const=Path("cublas_grouped_report.json"),
        metavar="FILE",
        help="write the card, versions, errors and ratios to a new file (default: %(const)s)",
    )


def report(options: argparse.Namespace) -> Iterator[str]:
    """Yields the lines that the command prints."""
    if options.report:
        if not timing.gpu_backends():
            raise ValueError("--report needs a GPU. See python -m cublas_grouped doctor.")
        yield from survey.write(options.report)
        return
    xp, dtype = timing.array_library(), BY_NAME.get(options.dtype, FLOAT32)
    if options.shapes:
        given = work.listed(xp, dtype, options.shapes)
    else:
        sizes = options.sizes or work.dealt(options.rows, options.groups)
        given = work.ragged(xp, dtype, sizes, options.k, options.n, options.form, options.quantize)
    seconds, errors, refused = timing.check_and_time(
        given, "tf32" if options.dtype == "tf32" else "highest"
    )
    width = max(map(len, seconds)) + 2

    yield f"{given.title}, {options.dtype}, on the {'GPU' if timing.gpu_backends() else 'CPU'}"
    yield f"{'':<{width}}{'µs a call':>11}{'TFLOP/s':>10}{'loop / this':>13}{'off the loop':>14}"
    operations = given.operations * (4 if dtype in COMPLEX else 1)
    for name in sorted(seconds, key=seconds.__getitem__):
        figures = f"{seconds[name] * 1e6:11.1f}{operations / seconds[name] / 1e12:10.3f}"
        off = f"{errors[name]:14.1e}" if name in errors else ""
        yield f"{name:<{width}}{figures}{seconds['loop'] / seconds[name]:13.2f}{off}"
    yield from (f"{name} did not run: {reason}" for name, reason in refused.items())
