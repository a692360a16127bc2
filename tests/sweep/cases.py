"""The layers, token counts and routings that the sweep tries."""

import csv
from itertools import cycle
from typing import NamedTuple

from processes import ROOT

from cublas_grouped._backends.common.sorting import FEW_SLOTS

MOST_TOKENS = 32768
ROUTINGS = "even", "skewed", "one_expert"

# A launch or a tile's path changes where the groups come to average more rows than these:
ROWS_IN_A_GROUP = (
    2,  # portable fetches its weights early
    8,  # hopper's boxes of rows grow
    16,  # a small layer goes from portable to hopper
    32,  # portable leaves its short tiles
    64,  # a weight's gradient takes a second block of k, and FP8 a second band
    84,  # quantized weights on hopper leave their short tiles
    256,  # a group takes a second tile
    512,  # a ragged k joins the queue of long groups
    1024,  # and may be split
)


class Layer(NamedTuple):
    name: str
    hidden: int
    inner: int
    experts: int
    top_k: int

    def token_counts(self):
        """Returns the counts on both sides of each threshold, and all powers of two.

        The latter straddle the thresholds that follow from the widths and from the card.
        """
        thresholds = [FEW_SLOTS, *(rows * self.experts for rows in ROWS_IN_A_GROUP)]
        counts = {slots // self.top_k + side for slots in thresholds for side in (0, 1)}
        counts |= {1 << power for power in range(MOST_TOKENS.bit_length())}
        return sorted(count for count in counts if count <= MOST_TOKENS)

    def main_token_counts(self):
        """Returns a count at which rows are copied, and two at which they may be gathered."""
        return [FEW_SLOTS // self.top_k * factor for factor in (1, 2, 16)]


class Case(NamedTuple):
    layer: Layer
    tokens: int
    routing: str

    def __str__(self):
        return f"{self.layer.name}-{self.tokens}_tokens-{self.routing}"


def _benchmarked_layers():
    """Returns the benchmark's training layers. Its layers for decoding have the same widths."""
    with open(ROOT / "benchmarks/workloads_layers.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["suite"] == "train"]
    return [Layer(row["name"], *(int(row[key]) for key in Layer._fields[1:])) for row in rows]


NARROW = Layer("narrow", hidden=128, inner=64, experts=8, top_k=2)
UNEVEN = Layer("uneven", hidden=1000, inner=360, experts=60, top_k=3)  # it fills no tile
WIDE = Layer("wide", hidden=7168, inner=2048, experts=16, top_k=2)
LAYERS = [*_benchmarked_layers(), NARROW, UNEVEN, WIDE]


def with_every_routing(layer):
    return [Case(layer, tokens, routing) for tokens in layer.token_counts() for routing in ROUTINGS]


def with_routings_in_turn(layer, counts, start=0):
    """Gives each count one routing. Sweeps with consecutive `start`s try different ones."""
    start %= len(ROUTINGS)
    routings = cycle(ROUTINGS[start:] + ROUTINGS[:start])
    return [Case(layer, tokens, next(routings)) for tokens in counts]
