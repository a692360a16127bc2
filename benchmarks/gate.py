"""Compares a run with the committed results. Ratios to the peers travel between machines better
than times do, so only they are compared."""

import json
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).with_name("results")
LOSS = 0.1

Row = dict[str, Any]  # has a "workload". Each key that ends in "ratio" is a peer's time over ours.


def committed(suite: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{suite}.json").read_text())


def losses(row: Row, earlier: list[Row]) -> dict[str, str]:
    """Describes each ratio that has fallen by more than `LOSS`, by its key."""
    before = next((each for each in earlier if each["workload"] == row["workload"]), {})
    return {
        key: f"{row['workload']}: {key} is {row[key]}, down from {before[key]}"
        for key in before
        if key.endswith("ratio") and row[key] < (1 - LOSS) * before[key]
    }
