"""The manual's snippets run, its links lead somewhere, and its figures are the committed ones."""

import re
import shlex

import pytest
from processes import ROOT, python, run

import cublas_grouped as cg
from benchmarks import publish
from benchmarks.gate import RESULTS, committed

PAGES = {path.name: path for folder in ("", "docs/") for path in sorted(ROOT.glob(f"{folder}*.md"))}


def snippets(page, language):
    return re.findall(f"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


SLOW_PAGES = "training.md", "models.md", "lora.md", "migrating.md", "scaling.md", "CHANGELOG.md"
WITH_SNIPPETS = [
    pytest.param(page, marks=[pytest.mark.slow] * (page in SLOW_PAGES))
    for page in PAGES
    if snippets(page, "python")
]


@pytest.mark.parametrize("page", WITH_SNIPPETS)
def test_snippets_run(page, on_gpu):
    script = "\n".join(snippets(page, "python"))
    for module in {"torch", "jax", "transformers"} & set(re.findall(r"\w+", script)):
        pytest.importorskip(module)
    if "patch_pyg" in script:
        pytest.importorskip("torch_geometric")
    script = script if on_gpu else script.replace("cupy", "numpy").replace('"cublas"', '"cpu"')
    assert python(f"{script}\nprint(cg.__version__)").endswith(f"{cg.__version__}\n")


COMMANDS = [
    pytest.param(line, marks=[pytest.mark.exhaustive] * ("--quantize" in line))
    for line in "".join(snippets("api.md", "sh")).splitlines()
]


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_run(command):
    assert "µs a call" in run(*shlex.split(command)[1:])


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (file or page)
        assert target.is_file()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_tables_are_those_of_the_results(page):
    text = page.read_text()
    summaries = "summary lists", "summary layers", "summary products"
    for table in ["headline"] if page.name == "README.md" else summaries:
        assert f"<!-- table: {table} -->\n| " in text
    assert text == publish.with_tables(text), "run python -m benchmarks.publish"


def test_the_manual_names_the_card_of_each_suite():
    lines = PAGES["performance.md"].read_text().splitlines()
    for path in RESULTS.glob("*.json"):
        card = committed(path.stem)["gpu"]
        assert any(line.startswith(f"| {card} |") and f"`{path.stem}`" in line for line in lines)


def test_the_chart_shows_the_committed_results():
    pytest.importorskip("matplotlib")
    (times,) = (
        row["microseconds"]
        for row in committed("peers")["results"]
        if row["workload"] == "train/qwen3-30b-up/nt"
    )
    axes = publish.chart().axes[0]
    line = [label.get_text() for label in axes.get_yticklabels()].index("qwen3-30b-up")
    points = {each.get_label(): each.get_offsets()[line, 0] for each in axes.collections}
    assert points["DeepGEMM"] == times["DeepGEMM"] / times["ours"]
    assert points["torch._grouped_mm"] == times["PyTorch"] / times["ours"]


def test_a_peer_has_the_colour_of_the_legend_in_both_panels():
    pytest.importorskip("matplotlib")
    left, right = (
        {each.get_label(): tuple(each.get_facecolor()[0]) for each in axes.collections}
        for axes in publish.chart().axes
    )
    assert right and right.items() <= left.items()
