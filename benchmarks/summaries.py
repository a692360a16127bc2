"""The tables that sum the suites up: the manual's first page, the README's, and the lost rows."""

from collections.abc import Iterator
from typing import NamedTuple

from .gate import Row, committed
from .tables import Table, mean_and_least, name_of, rows_of_peers, with_options

_NOISE = 0.03
_LOOP, _FASTEST = "a CuPy loop", "the fastest peer"


class Comparison(NamedTuple):
    """Holds rows that stand against one peer, or each against its `best_peer`."""

    title: str
    peer: str
    heading: str  # the anchor of the manual's section that has the rows
    suite: str
    rows: list[Row]
    key: str = "ratio"
    is_headline: bool = True

    @property
    def link(self) -> str:
        """The title, as a link to its section."""
        return f"[{self.title}](#{self.heading})"


def _of(title: str, peer: str, heading: str, suite: str, *sections: str) -> Comparison:
    rows = [row for section in sections for row in committed(suite)[section]]
    return Comparison(title, peer, heading, suite, rows)


def _minor(comparison: Comparison) -> Comparison:
    """Returns the comparison as one that the README leaves out."""
    return comparison._replace(is_headline=False)


def _against_bare_cublas(title: str, section: str) -> Comparison:
    """Returns a section of `cublas_calls`, with the ratio of the bare call's time to "auto"'s."""
    rows = [
        row | {"ratio": row["microseconds"]["bare"] / row["microseconds"]["auto"]}
        for row in committed("cublas_calls")[section]
    ]
    return Comparison(title, "bare cuBLAS, with no checks", "cublas", "cublas_calls", rows)


def _lists() -> Iterator[Comparison]:
    yield _against_bare_cublas("A new list of 4 to 1,000 pairs", "new_lists")
    yield _of("A new list of 2 to 1,000 pairs", _LOOP, "new-lists", "new_lists", "new_lists")
    for count in 64, 4:
        title, rows = f"A new list of {count} pairs, with each option", with_options(count)
        yield Comparison(title, _LOOP, "new-lists", "list_options", rows, is_headline=count > 4)
    yield _minor(_of("A list of large matrices", _LOOP, "new-lists", "list_options", "heavy"))
    yield _of("New `Blocks`, of 1,000 or 10,000", _LOOP, "new-lists", "new_lists", "new_blocks")
    plans = _of("A planned list", _FASTEST, "lists-that-repeat", "lists", "workloads")
    yield _minor(plans._replace(key="plan_ratio"))
    title = "A block-sparse matrix times a vector"
    yield _of(title, "cuSPARSE's CSR", "small-blocks", "blocks", "block_sparse")


def _layers() -> Iterator[Comparison]:
    for title, peer, section in (
        ("A layer of experts, forward", "SonicMoE", "sonic_forward"),
        ("A layer of experts, with backward", "SonicMoE", "sonic_step"),
        ("Serving a layer from FP8 or `mxfp4` weights", "Humming", "humming"),
        ("Serving with FP8 rows and FP8 weights", "Humming", "humming_fp8"),
        ("Serving with FP8 rows and `mxfp4` weights", "Humming", "humming_fp8_on_4_bits"),
    ):
        yield _of(title, peer, "fused-libraries", "fused_peers", section)
    yield _of("A token of `generate`", "transformers' fastest", "layers", "layers", "generate")


def _products() -> Iterator[Comparison]:
    def of_peers(title: str, peer: str, heading: str, suite: str) -> Comparison:
        return Comparison(title, peer, heading, "peers", rows_of_peers(suite))

    libraries = "the fastest of cuBLASLt, DeepGEMM, PyTorch and a loop"
    yield of_peers("A training product in 16 bits", libraries, "training", "train")
    yield of_peers("A decoding product in 16 bits", libraries, "decoding", "decode")
    yield _of("A training product in FP8", "DeepGEMM", "fp8-arithmetic", "fp8", "products")
    title = "A training product under `jax.jit`"
    yield _of(title, "JAX's Mosaic kernel", "frameworks", "mosaic", "products")
    yield _minor(of_peers("A product of a graph network", _FASTEST, "graph-networks", "graph"))
    yield _minor(of_peers("A wide product in 32 or 64 bits", _FASTEST, "wide-layers", "wide"))
    for title, section in (
        ("A product with its backward pass", "pytorch"),
        ("A small product with its backward pass", "small_layers"),
    ):
        yield _minor(_of(title, "`torch._grouped_mm`", "frameworks", "training", section))


_AREAS = {"lists": _lists, "layers": _layers, "products": _products}


def _comparisons() -> list[Comparison]:
    return [each for area in _AREAS.values() for each in area()]


def summary(area: str) -> Table:
    yield area.capitalize(), "Against", "Geometric mean", "Least"
    for each in _AREAS[area]():
        yield each.link, each.peer, *mean_and_least(each.rows, each.key)


def headline() -> Table:
    yield "Call", "Against", "On", "Geometric mean", "Least"
    for each in _comparisons():
        if each.is_headline:
            card = committed(each.suite)["gpu"].split()[1]
            yield each.title, each.peer, card, *mean_and_least(each.rows, each.key)


def _others() -> Iterator[Comparison]:
    """Yields the rows with a peer that the summary has no line for."""
    yield _of("A new list", "a loop", "new-lists", "list_options", "few_pairs", "other_libraries")
    yield _against_bare_cublas("Sizes on the host", "sizes_on_the_host")
    yield _against_bare_cublas("A training product", "sizes_on_the_gpu")
    yield _of("Gram matrices", _LOOP, "new-lists", "new_lists", "gram")
    yield _of("Large products", "a loop", "lists-that-repeat", "lists", "large_products")
    yield _of("Small blocks", "`cupy.matmul`", "small-blocks", "blocks", "small")
    yield _of("Under `jit`", "`ragged_dot`", "frameworks", "jitted", "programs", "products")
    yield _of("A module", "its own code", "layers", "layers", "experts", "pyg")
    adapters = committed("layers")["gather"][1:]  # the first stands against our own product
    yield Comparison("`gather_matmul`", "`torch.bmm`", "layers", "layers", adapters)


def lost() -> Table:
    yield "Call", "Workload", "To", "Ratio"
    for each in *_comparisons(), *_others():
        for row in each.rows:
            if row[each.key] < 1 - _NOISE:
                yield each.link, name_of(row), row.get("best_peer", each.peer), row[each.key]
