"""The manual's tables, from the committed results. Each function gives a header and then rows."""

import re
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from .gate import RESULTS, Row, committed

Table = Iterator[Iterable[Any]]

FORMATS = "fp8_e4m3", "fp6_e3m2", "mxfp4"
_FAMILIES = {
    "train bf16": "Mixture-of-experts training in bfloat16",
    "train f16": "The same in float16",
    "train wgrad": "Their weight gradients",
    "decode": "Decoding",
    "graph": "Graph networks",
    "wide": "Wide layers in TF32, float32 and float64",
}
_NEW_LISTS = {
    "new_lists": "Lists never seen before, of 2 to 1,000 pairs",
    "new_blocks": "`Blocks` never seen before",
    "gram": "Gram matrices",
}


def _time(microseconds: float) -> str:
    return f"{microseconds:,.0f}" if microseconds >= 100 else f"{microseconds:.1f}"


def _times(row: Row, *names: str) -> list[str]:
    return [_time(row["microseconds"][name]) for name in names]


def _name(row: Row) -> str:
    return re.sub("^[a-z]+/", "", row["workload"]).replace("/", ", ")


def _summary(title: str, rows: list[Row], key: str = "ratio") -> tuple[str, float, float]:
    ratios = [row[key] for row in rows]
    return title, statistics.geometric_mean(ratios), min(ratios)


# A title and a peer for each section of `fused_peers`.
_FUSED = {
    "sonic_forward": ("A layer of experts, forward", "SonicMoE"),
    "sonic_step": ("A layer of experts, with backward", "SonicMoE"),
    "humming": ("Serving a layer from FP8 or `mxfp4` weights", "Humming"),
    "humming_fp8": ("Serving with FP8 rows and FP8 weights", "Humming"),
    "humming_fp8_on_4_bits": ("Serving with FP8 rows and `mxfp4` weights", "Humming"),
}


def summary() -> Table:
    peers, lists, training = (
        committed("peers")["results"],
        committed("lists"),
        committed("training"),
    )
    yield "Workloads", "Geometric mean", "Least"
    for section, (title, peer) in _FUSED.items():
        yield _summary(f"{title}, against {peer}", committed("fused_peers")[section])
    for family, title in _FAMILIES.items():
        rows = committed("decoding")["results"] if family == "decode" else peers
        yield _summary(title, [row for row in rows if row["family"] == family])
    for format in FORMATS:
        title = f"Decoding from `{format}`, against the peers in 16 bits"
        yield _summary(title, committed("quantized")["decode"], f"{format}_ratio")
    yield _summary("Lists, from a plan", lists["workloads"], "plan_ratio")
    yield _summary("Lists that repeat, against a CuPy loop", lists["workloads"], "call_ratio")
    for section, title in _NEW_LISTS.items():
        yield _summary(f"{title}, against a CuPy loop", committed("new_lists")[section])
    for count in 4, 64:
        yield _summary(f"{count} new pairs with each option, likewise", _with_options(count))
    yield _summary("Heavy lists, likewise", committed("list_options")["heavy"])
    yield _summary("100,000 small blocks, against `cupy.matmul`", committed("blocks")["small"])
    title = "A block-sparse matrix times a vector, against cuSPARSE"
    yield _summary(title, committed("blocks")["block_sparse"])
    yield _summary("FP8 rows and weights, against DeepGEMM", committed("fp8")["products"])
    title = "A layer of experts, with backward, against transformers' `grouped_mm`"
    yield _summary(title, committed("layers")["experts"])
    title = "`gather_matmul` on a few rows over low-rank adapters, against `torch.bmm`"
    yield _summary(title, committed("layers")["gather"][1:])
    yield _summary("Forward and backward, against `torch._grouped_mm`", training["pytorch"])
    yield _summary("The same in layers of a millisecond or less", training["small_layers"])
    jitted = committed("jitted")
    title = "One product under `jit`, against JAX's Mosaic kernel"
    yield _summary(title, committed("mosaic")["products"])
    title = "24 small layers under `jit` and their training step, against `jax.lax.ragged_dot`"
    yield _summary(title, jitted["programs"][:2])


def _against_cublas_lt() -> list[Row]:
    """Returns the training products, with the ratio of cuBLASLt's time to that of "auto"."""
    rows = committed("cublas_calls")["sizes_on_the_gpu"]
    return [x | {"ratio": x["microseconds"]["bare"] / x["microseconds"]["auto"]} for x in rows]


def headline() -> Table:
    """Whole calls first, and then single products."""
    new, layers, loop = committed("new_lists"), committed("layers"), "a CuPy loop"
    sparse, jitted = committed("blocks")["block_sparse"], committed("mosaic")["products"]

    def line(title: str, peer: str, suite: str, rows: list[Row], key: str = "ratio") -> Any:
        card = committed(suite)["gpu"].split()[1]
        return title, peer, card, *_summary(title, rows, key)[1:]

    yield "Call", "Against", "On", "Geometric mean", "Least"
    yield line("A new list of 2 to 1,000 pairs", loop, "new_lists", new["new_lists"])
    yield line("A new list of 64 pairs, with each option", loop, "list_options", _with_options(64))
    yield line("New `Blocks`, of 1,000 or 10,000", loop, "new_lists", new["new_blocks"])
    yield line("A block-sparse matrix times a vector", "cuSPARSE's CSR", "blocks", sparse)
    for section, (title, peer) in _FUSED.items():
        yield line(title, peer, "fused_peers", committed("fused_peers")[section])
    yield line("A token of `generate`", "transformers' fastest", "layers", layers["generate"])
    yield line("A training product under `jax.jit`", "JAX's Mosaic kernel", "mosaic", jitted)
    grouped_gemm = "cuBLASLt's grouped GEMM"
    yield line("A training product in 16 bits", grouped_gemm, "cublas_calls", _against_cublas_lt())
    yield line("Decoding in 16 bits", grouped_gemm, "decoding", committed("decoding")["results"])
    yield line("A training product in FP8", "DeepGEMM", "fp8", committed("fp8")["products"])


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


def lost() -> Table:
    yield "Workload", "To", "Ratio"
    lists, training = committed("lists"), committed("training")
    for row in committed("peers")["results"] + committed("decoding")["results"]:
        if row["ratio"] < 1:
            yield _name(row), row["best_peer"], row["ratio"]
    for row in _against_cublas_lt():
        if row["ratio"] < 1:
            yield _name(row), "cuBLASLt grouped", row["ratio"]
    for row in lists["workloads"]:
        if row["plan_ratio"] < 1:
            yield _name(row), row["best_peer"], row["plan_ratio"]
    new = [row for section in _NEW_LISTS for row in committed("new_lists")[section]]
    for section in "few_pairs", "options", "heavy", "other_libraries":
        new += committed("list_options")[section]
    layers = training["pytorch"] + training["small_layers"]
    layers += committed("layers")["gather"][1:]  # the first stands against our own product
    others = [("PyTorch", layers), ("transformers", committed("layers")["generate"])]
    others += [("JAX", committed("jitted")[section]) for section in ("programs", "products")]
    others += [("CuPy", committed("blocks")[section]) for section in ("small", "block_sparse")]
    others += [("DeepGEMM", committed("fp8")["products"])]
    for section, (title, peer) in _FUSED.items():
        for row in committed("fused_peers")[section]:
            if row["ratio"] < 1:
                yield f"{title}: {row['workload'].replace('/', ', ')}", peer, row["ratio"]
    for peer, rows in ("loop", lists["large_products"] + new), *others:
        yield from ((_name(row), peer, row["ratio"]) for row in rows if row["ratio"] < 1)


def ragged(suite: str, results: str = "peers") -> Table:
    yield "Workload", "Type", "Ours", "Best peer", "Which", "Ratio", "Dense", "Memory"
    for row in committed(results)["results"]:
        if row["workload"].startswith(f"{suite}/"):
            ours, best, *references = _times(row, "ours", row["best_peer"], "dense", "memory")
            yield _name(row), row["dtype"], ours, best, row["best_peer"], row["ratio"], *references


def quantized(section: str) -> Table:
    yield "Workload", "16 bits", "Which", *(text for f in FORMATS for text in (f"`{f}`", "Ratio"))
    for row in committed("quantized")[section]:
        cells = (cell for f in FORMATS for cell in (*_times(row, f), row[f"{f}_ratio"]))
        yield _name(row), *_times(row, row["best_peer"]), row["best_peer"], *cells


def by_column() -> Table:
    rows = committed("quantized")["by_column"]
    names = [key.removesuffix("_ratio") for key in rows[0] if key.endswith("_ratio")]
    yield "Workload", "16 bits", *(text for name in names for text in (f"`{name}`", "Ratio"))
    for row in rows:
        cells = (cell for name in names for cell in (*_times(row, name), row[f"{name}_ratio"]))
        yield _name(row), *_times(row, "16 bits"), *cells


def fp8(section: str) -> Table:
    rows = committed("fp8")[section]
    headings = {"ours": "Ours", "DeepGEMM": "DeepGEMM", "bfloat16": "In bfloat16"}
    headings["rounding"] = "From bfloat16 rows"
    ours, peer, *others = (name for name in headings if name in rows[0]["microseconds"])
    yield "Workload", headings[ours], headings[peer], "Ratio", *map(headings.get, others)
    for row in rows:
        yield _name(row), *_times(row, ours, peer), row["ratio"], *_times(row, *others)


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
    yield from (_summary(title, rows) for title, rows in kinds.items())


def lists() -> Table:
    yield "List", "Plan", "Best peer", "Which", "Ratio", "Call", "CuPy loop", "Ratio"
    for row in committed("lists")["workloads"]:
        plan, best, *call = _times(row, "plan", row["best_peer"], "grouped_gemm", "CuPy loop")
        yield _name(row), plan, best, row["best_peer"], row["plan_ratio"], *call, row["call_ratio"]


def against(suite: str, *sections: str) -> Table:
    """For rows with one peer."""
    yield "Workload", "Ours", "Theirs", "Ratio"
    for section in sections:
        for row in committed(suite)[section]:
            yield _name(row), *_times(row, "ours", "theirs"), row["ratio"]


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
    yield "Step", *map(_name, report["compiled"])
    for section, title in titles.items():
        yield title, *(row["ratio"] for row in report[section])


def share_of_experts() -> Table:
    yield "Layer", "`distributed.moe`, MiB", "`moe`, MiB", "`distributed.moe`, µs", "`moe`, µs"
    for row in committed("layer_routes")["share_of_experts"]:
        memory = (f"{row[f'{who}_mebibytes']:,.0f}" for who in ("ours", "theirs"))
        yield _name(row), *memory, *_times(row, "ours", "theirs")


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


def _with_options(count: int) -> list[Row]:
    rows = committed("list_options")["options"]
    return [row for row in rows if row["workload"].startswith(f"{count} pairs")]


def cublas_calls(section: str) -> Table:
    """Has each contender's time, and the ratio of the section's yardstick to `backend="cublas"`."""
    rows = committed("cublas_calls")[section]
    headings = {"cublas": '`"cublas"`', "auto": '`"auto"`', "bare": "Bare", "loop": "Loop"}
    names = [name for name in headings if name in rows[0]["microseconds"]]
    yardstick = headings["auto" if section == "new_lists" else "bare"]
    yield "Workload", *map(headings.get, names), f'{yardstick} over `"cublas"`'
    yield from ((_name(row), *_times(row, *names), row["ratio"]) for row in rows)


def first_call() -> Table:
    (row,) = committed("new_lists")["first_call"]
    yield "List", *list(row)[1:]
    yield row.values()


def times(suite: str, section: str) -> Table:
    """For a section whose rows have the same few times."""
    rows = [row for row in committed(suite)[section] if "microseconds" in row]
    yield "Workload", *rows[0]["microseconds"]
    yield from ((_name(row), *_times(row, *row["microseconds"])) for row in rows)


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
