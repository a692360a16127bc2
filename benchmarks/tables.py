"""The manual's tables, from the committed results. Each function gives a header and then rows."""

import re
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from .gate import RESULTS, Row, committed

Table = Iterator[Iterable[Any]]

FORMATS = "fp8_e4m3", "fp6_e3m2", "mxfp4"


def _time(microseconds: float) -> str:
    return f"{microseconds:,.0f}" if microseconds >= 100 else f"{microseconds:.1f}"


def _times(row: Row, *names: str) -> list[str]:
    return [_time(row["microseconds"][name]) for name in names]


def name_of(row: Row) -> str:
    return re.sub("^[a-z]+/", "", row["workload"]).replace("/", ", ")


def mean_and_least(rows: list[Row], key: str = "ratio") -> tuple[float, float]:
    """Returns the geometric mean of the rows' ratios, and the least of them."""
    ratios = [row[key] for row in rows]
    return statistics.geometric_mean(ratios), min(ratios)


def cards() -> Table:
    suites: dict[tuple[str, str], list[str]] = {}
    for path in sorted(RESULTS.glob("*.json")):
        report = committed(path.stem)
        suites.setdefault((report["gpu"], report["cublas"]), []).append(f"`{path.stem}`")
    yield "GPU", "cuBLAS", "Suites"
    yield from ((*machine, ", ".join(names)) for machine, names in sorted(suites.items()))


def machine() -> Table:
    report = committed("peers")
    yield "GPU", "Reads, TB/s", "cuBLAS", "CuPy", "PyTorch", "JAX", "DeepGEMM"
    versions = (report[key] for key in ("cublas", "cupy-cuda13x", "torch", "jax", "sgl-deep-gemm"))
    yield report["gpu"], report["machine"][0]["terabytes_a_second"], *versions


def rows_of_peers(suite: str) -> list[Row]:
    """Returns the rows of `peers` that belong to one suite of workloads.csv, such as "train"."""
    return [row for row in committed("peers")["results"] if row["workload"].startswith(f"{suite}/")]


def ragged(suite: str) -> Table:
    yield "Workload", "Type", "Ours", "Best peer", "Which", "Ratio", "Dense", "Memory"
    for row in rows_of_peers(suite):
        ours, best, *references = _times(row, "ours", row["best_peer"], "dense", "memory")
        yield name_of(row), row["dtype"], ours, best, row["best_peer"], row["ratio"], *references


def quantized(section: str) -> Table:
    yield "Workload", "16 bits", "Which", *(text for f in FORMATS for text in (f"`{f}`", "Ratio"))
    for row in committed("quantized")[section]:
        cells = (cell for f in FORMATS for cell in (*_times(row, f), row[f"{f}_ratio"]))
        yield name_of(row), *_times(row, row["best_peer"]), row["best_peer"], *cells


def by_column() -> Table:
    rows = committed("quantized")["by_column"]
    names = [key.removesuffix("_ratio") for key in rows[0] if key.endswith("_ratio")]
    yield "Workload", "16 bits", *(text for name in names for text in (f"`{name}`", "Ratio"))
    for row in rows:
        cells = (cell for name in names for cell in (*_times(row, name), row[f"{name}_ratio"]))
        yield name_of(row), *_times(row, "16 bits"), *cells


def fp8(section: str) -> Table:
    rows = committed("fp8")[section]
    headings = {"ours": "Ours", "DeepGEMM": "DeepGEMM", "bfloat16": "In bfloat16"}
    headings["rounding"] = "From bfloat16 rows"
    ours, peer, *others = (name for name in headings if name in rows[0]["microseconds"])
    yield "Workload", headings[ours], headings[peer], "Ratio", *map(headings.get, others)
    for row in rows:
        yield name_of(row), *_times(row, ours, peer), row["ratio"], *_times(row, *others)


def portable() -> Table:
    kinds: dict[str, list[Row]] = {}
    report = committed("portable")
    for section, title in ("train", "Training"), ("decode", "Decoding"):
        for row in report[section]:
            kinds.setdefault(f"{title}, `{row['workload'].rpartition('/')[2]}`", []).append(row)
    for row in report["moe"]:
        title = "`moe`, training" if row["workload"].startswith("train") else "`moe`, decoding"
        kinds.setdefault(title, []).append(row)
    yield "Workloads", "Geometric mean", "Least"
    yield from ((title, *mean_and_least(rows)) for title, rows in kinds.items())


def lists() -> Table:
    yield "List", "Plan", "Best peer", "Which", "Ratio", "Call", "CuPy loop", "Ratio"
    for row in committed("lists")["workloads"]:
        plan, best, *call = _times(row, "plan", row["best_peer"], "grouped_gemm", "CuPy loop")
        yield (
            name_of(row),
            plan,
            best,
            row["best_peer"],
            row["plan_ratio"],
            *call,
            row["call_ratio"],
        )


def against(suite: str, *sections: str) -> Table:
    """For rows with one peer."""
    yield "Workload", "Ours", "Theirs", "Ratio"
    for section in sections:
        for row in committed(suite)[section]:
            yield name_of(row), *_times(row, "ours", "theirs"), row["ratio"]


def sonic() -> Table:
    yield "Layer", "Ours", "SonicMoE", "Eager SonicMoE", "Ratio", "Our MiB", "Its MiB"
    for section, title in ("sonic_forward", "forward"), ("sonic_step", "step"):
        for row in committed("fused_peers")[section]:
            times = _times(row, "ours", "theirs", "theirs, eager")
            memory = (f"{row['mebibytes'][who]:,}" for who in ("ours", "theirs"))
            yield f"{row['workload']}, {title}", *times, row["ratio"], *memory


def humming() -> Table:
    """Has a column for each number of tokens, with our time and then the ratio."""
    lines: dict[tuple[str, str], dict[int, str]] = {}
    for section in "humming", "humming_fp8", "humming_fp8_on_4_bits":
        for row in committed("fused_peers")[section]:
            format, tokens = row["workload"].split("/")
            cells = lines.setdefault((f"`{format}`", "FP8" if "fp8" in section else "bfloat16"), {})
            cells[int(tokens)] = f"{_time(row['microseconds']['ours'])} ({row['ratio']:.2f})"
    yield "Weights", "Rows", *(f"{tokens:,}" for tokens in cells)
    yield from ((*types, *cells.values()) for types, cells in lines.items())


def layer_routes() -> Table:
    titles = {
        "compiled": "`torch.compile`",
        "jitted": "`jax.jit`",
        "biases": "Both biases",
        "autocast": "Autocast",
        "selective_checkpoint": "A selective checkpoint",
        "accumulating": "`accumulate_into`",
        "sorted_and_apart": "`experts`, with gate and up apart",
        "one_rank": "`distributed.moe` on one rank",
    }
    report = committed("layer_routes")
    yield "Step", *map(name_of, report["compiled"])
    for section, title in titles.items():
        yield title, *(row["ratio"] for row in report[section])


def share_of_experts() -> Table:
    yield "Layer", "`distributed.moe`, MiB", "`moe`, MiB", "`distributed.moe`, µs", "`moe`, µs"
    for row in committed("layer_routes")["share_of_experts"]:
        memory = (f"{row[f'{who}_mebibytes']:,.0f}" for who in ("ours", "theirs"))
        yield name_of(row), *memory, *_times(row, "ours", "theirs")


def loading() -> Table:
    yield "Format", "Seconds", "Model, MiB", "One layer's experts, MiB", "Peak, MiB"
    for row in committed("loading")["models"]:
        memory = (f"{row[part]:,}" for part in ("model", "layer", "peak"))
        yield f"`{row['workload']}`", f"{row['seconds']:.1f}", *memory


def finetuning() -> Table:
    """Has a row for each layer, and gives our time and our memory as multiples of the peer's."""
    report = committed("finetuning")
    by_layer: dict[str, list[Row]] = {}
    for row in report["frozen"] + report["adapters"]:
        by_layer.setdefault(row["workload"].rpartition(", ")[0], []).append(row)
    formats = "`int4`", "`nvfp4`", "`mxfp4`", "LoRA on bfloat16", "LoRA on `int4`"
    yield "Layer", "Baseline, µs", *formats, "Memory with LoRA"
    for layer, rows in by_layer.items():
        multiples = [row["microseconds"]["ours"] / row["microseconds"]["theirs"] for row in rows]
        memory = rows[-1]["ours_mebibytes"] / rows[-1]["theirs_mebibytes"]
        yield layer, *_times(rows[0], "theirs"), *multiples, memory


def _optional_cells(row: Row) -> dict[str, Any]:
    """Those that only some sections of `layers` have, by their heading."""
    cells = {}
    if "host" in row["microseconds"]:
        (cells["Host"],) = _times(row, "host")
    if "kept_mebibytes" in row:
        cells["MiB kept"] = f"{row['kept_mebibytes']:.0f}"
    return cells


def layers(section: str) -> Table:
    rows = committed("layers")[section]
    yield "Layer", "Ours", "Products", "Times as long", "Error", *_optional_cells(rows[0])
    for row in rows:
        name, error = row["workload"].replace("/", ", "), f"{row['error']:.4f}"
        times = _times(row, "ours", "products")
        yield name, *times, 1 / row["ratio"], error, *_optional_cells(row).values()


def options() -> Table:
    """Has a line for each option, with the times for both lengths of list."""
    cells: dict[str, list[Any]] = {}
    for row in committed("list_options")["options"]:
        _, option = row["workload"].split("/")
        cells.setdefault(option, []).extend([*_times(row, "ours", "theirs"), row["ratio"]])
    yield "Option", "4 pairs", "Loop", "Ratio", "64 pairs", "Loop", "Ratio"
    yield from ((option, *values) for option, values in cells.items())


def with_options(count: int) -> list[Row]:
    rows = committed("list_options")["options"]
    return [row for row in rows if row["workload"].startswith(f"{count} pairs")]


def cublas_calls(section: str) -> Table:
    """Has each contender's time, and the ratio of the section's yardstick to `backend="cublas"`."""
    rows = committed("cublas_calls")[section]
    headings = {"cublas": '`"cublas"`', "auto": '`"auto"`', "bare": "Bare", "loop": "Loop"}
    names = [name for name in headings if name in rows[0]["microseconds"]]
    yardstick = headings["auto" if section == "new_lists" else "bare"]
    yield "Workload", *map(headings.get, names), f'{yardstick} over `"cublas"`'
    yield from ((name_of(row), *_times(row, *names), row["ratio"]) for row in rows)


def first_call() -> Table:
    (row,) = committed("new_lists")["first_call"]
    yield "List", *list(row)[1:]
    yield row.values()


def times(suite: str, section: str) -> Table:
    """For a section whose rows have the same few times."""
    rows = [row for row in committed(suite)[section] if "microseconds" in row]
    yield "Workload", *rows[0]["microseconds"]
    yield from ((name_of(row), *_times(row, *row["microseconds"])) for row in rows)


def list_host(section: str) -> Table:
    rows = committed("lists")[section]
    yield "List", *list(rows[0])[1:]
    yield from ((row["workload"], *map(_time, list(row.values())[1:])) for row in rows)


def growth(axis: str) -> Table:
    rows = [row for row in committed("rules")["growth"] if axis in row]
    yield "Layer", *(f"{value:,} {axis}" for value in rows[0][axis])
    for row in rows:
        yield row["workload"].partition("/")[0], *map(_time, row["microseconds"])


def choices() -> Table:
    yield "Problem", '`"auto"`', "Best", "Times as long"
    for row in committed("rules")["choices"] + committed("lists")["choices"]:
        if row["over_best"] > 1.1:
            best = min(row["microseconds"], key=row["microseconds"].get)
            yield row["workload"].replace("/", ", "), row["chosen"], best, row["over_best"]
