"""The rows of workloads.csv, and their group sizes."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Workload:
    suite: str
    name: str
    form: str
    dtype: str
    groups: int
    rows: int
    k: int
    n: int
    sizes: str

    @property
    def label(self) -> str:
        return f"{self.suite}/{self.name}/{self.form}"

    @property
    def family(self) -> str:
        """The rows that it shares a mean with."""
        if self.suite != "train":
            return self.suite
        return "train wgrad" if self.form == "wgrad" else f"train {self.dtype}"

    def draws(self) -> list[np.ndarray]:
        """The group sizes that calls rotate through, so that decoding finds no weights in L2."""
        rng = np.random.default_rng(0)
        return [self._draw(rng) for _ in range(4 if self.sizes.startswith("top") else 1)]

    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        groups, rows = self.groups, self.rows
        if self.sizes == "even":
            return np.diff(np.arange(groups + 1) * rows // groups)
        if self.sizes == "routed":
            return rng.multinomial(rows, rng.dirichlet(np.full(groups, 4)))
        if self.sizes == "zipf":
            shares = rng.permutation(np.arange(1, groups + 1) ** -1.2)
            return rng.multinomial(rows, shares / shares.sum())
        if self.sizes == "cuts":
            return np.diff([0, *np.sort(rng.integers(0, rows + 1, groups - 1)), rows])
        top = int(self.sizes.removeprefix("top"))
        picks = [rng.choice(groups, top, replace=False) for _ in range(rows // top)]
        return np.bincount(np.concatenate(picks), minlength=groups)


def load(pattern: str = "") -> list[Workload]:
    """The workloads whose label the regular expression `pattern` is found in."""
    with Path(__file__).with_name("workloads.csv").open() as file:
        workloads = [
            Workload(
                row["suite"],
                row["name"],
                form,
                row["dtype"],
                *(int(row[axis]) for axis in ("groups", "rows", "k", "n")),
                row["sizes"],
            )
            for row in csv.DictReader(file)
            for form in row["forms"].split()
        ]
    return [workload for workload in workloads if re.search(pattern, workload.label)]
