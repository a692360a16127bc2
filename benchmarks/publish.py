"""Rewrites the manual's tables and its charts from the committed results. Needs no GPU.

A table stands below a comment such as `<!-- table: ragged train -->`, which names a function of
`tables` or `summaries` and its arguments.
"""

import math
import re
from pathlib import Path
from typing import Any

from . import summaries, tables
from .gate import committed

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "README.md", ROOT / "docs/performance.md"

_PANELS = {
    "Mixture of experts": "(train|decode)/.*/nt",
    "Graphs, wide layers": "(graph|wide)/.*/nn",
}
_PEERS = {  # a marker, a colour, and what the best is taken of
    "cuBLAS grouped": ("s", "C0", "cuBLAS grouped"),
    "cuBLASLt grouped": ("P", "C1", "cuBLASLt"),
    "best loop": ("o", "C2", "loop"),
    "torch._grouped_mm": ("^", "C3", "PyTorch"),
    "DeepGEMM": ("D", "C4", "DeepGEMM"),
}
_LIST_CURVES = {  # a label and a style
    "auto": ("grouped_gemm", "o-"),
    "cublas": ('grouped_gemm, backend="cublas"', "s-"),
    "bare": ("cublasGemmGroupedBatchedEx, with no checks", "^--"),
    "loop": ("a loop of a @ b in CuPy", "x:"),
}


def _table(match: re.Match[str]) -> str:
    name, *arguments = match[2].split()
    header, *rows = (
        [f"{cell:.2f}" if isinstance(cell, float) else cell for cell in row]
        for row in (vars(tables) | vars(summaries))[name](*arguments)
    )
    first = rows[0] if rows else header
    rule = "|".join("--:" if re.fullmatch(r"[\d,.]+", cell) else "---" for cell in first)
    header, *rows = (f"| {' | '.join(row)} |\n" for row in (header, *rows))
    return f"{match[1]}{header}|{rule}|\n{''.join(rows)}"


def with_tables(text: str) -> str:
    return re.sub(r"(<!-- table: (.*) -->\n)(?:\|.*\n)*", _table, text)


def lists_chart() -> Any:
    """Returns the figure of float64 lists' times against their length."""
    from matplotlib.figure import Figure

    report, figure = committed("cublas_calls"), Figure((8, 3.4), layout="constrained")
    rows, axes = report["new_lists"], figure.subplots()
    counts = [int(re.sub(r"\D", "", row["workload"])) for row in rows]
    for name, (label, style) in _LIST_CURVES.items():
        axes.loglog(counts, [row["microseconds"][name] for row in rows], style, label=label)
    card = report["gpu"].removeprefix("NVIDIA ")
    axes.set(xlabel=f"Pairs of float64 matrices with sides of 8 to 120, {card}")
    axes.set(ylabel="µs a call; lower is better")
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.set_xticks([], minor=True)
    axes.yaxis.set(major_formatter="{x:,.0f}", minor_formatter="")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    return figure


def layers_chart() -> Any:
    from matplotlib.figure import Figure

    report, figure = committed("layers"), Figure((10, 2.8), layout="constrained")
    panels = {"forward": "Forward", "with_backward": "Forward and backward"}
    for axes, (section, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        names = [row["workload"] for row in report[section]]
        for who, label in ("ours", "the whole layer"), ("products", "its products alone"):
            times = [row["microseconds"][who] / 1000 for row in report[section]]
            height = -0.4 if who == "ours" else 0.4
            bars = axes.barh(names, times, height, align="edge", label=label)
            axes.bar_label(bars, fmt="%.2f", padding=2)
        axes.set(title=title, ylim=(len(names) - 0.5, -0.5), xmargin=0.15)
    axes.legend(frameon=False)
    card = report["gpu"].removeprefix("NVIDIA ")
    figure.supxlabel(f"Milliseconds for a layer of experts, {card}.", size=10)
    return figure


def chart() -> Any:
    from matplotlib.figure import Figure

    report, figure = committed("peers"), Figure((10, 3.7), layout="constrained")
    for axes, (title, pattern) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        rows = [row for row in report["results"] if re.fullmatch(pattern, row["workload"])]
        axes.axvline(1, color="black", label="cublas_grouped")
        for peer, (marker, colour, word) in _PEERS.items():
            ratios = [
                min((t for name, t in times.items() if word in name), default=float("nan"))
                / times["ours"]
                for times in (row["microseconds"] for row in rows)
            ]
            if not all(map(math.isnan, ratios)):
                axes.scatter(
                    ratios, range(len(rows)), 28, colour, marker=marker, label=peer, alpha=0.85
                )
        axes.set(title=title, xscale="log", ylim=(len(rows) - 0.4, -0.6))
        axes.set_yticks(range(len(rows)), [row["workload"].split("/")[1] for row in rows])
        low, high = 0.8, axes.get_xlim()[1]
        steps = (1, 1.5, 2, 3, 4, 5) if high < 10 else (1, 3, 10, 30, 100, 300)
        axes.set_xticks(steps, [f"{step}×" for step in steps])
        axes.set_xticks([], minor=True)
        axes.set_xlim(low, high)
        axes.grid(alpha=0.3)
    card = report["gpu"].removeprefix("NVIDIA ")
    figure.supxlabel(
        f"Each peer's time over ours, forward pass, {card}. Right of 1×, we are faster.", size=10
    )
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=6,
        columnspacing=1,
        frameon=False,
    )
    return figure


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_tables(page.read_text()))
    chart().savefig(ROOT / "docs/peers.png", dpi=130)
    layers_chart().savefig(ROOT / "docs/layers.png", dpi=130)
    lists_chart().savefig(ROOT / "docs/lists.png", dpi=130)
