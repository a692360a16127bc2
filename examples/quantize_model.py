"""Quantizes the experts of a published model, saves it, opens it again, and measures what is lost.

    python examples/quantize_model.py [name or folder]

It needs transformers 5.17 or later for Granite, which it downloads (2.7 GB). Without a GPU it takes
a few minutes.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from cublas_grouped.integrations import from_pretrained, quantize_experts

NAME = sys.argv[1] if sys.argv[1:] else "ibm-granite/granite-3.1-1b-a400m-instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXT = """
A river begins as rain or melting snow high in the hills. The water runs downhill in small streams,
which join one another until they form a single channel. In its upper course the river is fast and
narrow, and it cuts a steep valley into the rock. Lower down, the land becomes flatter and the
river slows. It drops the sand and mud that it has carried, and begins to wind from side to side
across a wide plain. Farmers have settled on such plains for thousands of years, because each flood
leaves a fresh layer of fertile soil. Towns grew up where the river could be crossed, and boats
carried grain and timber between them. At last the river reaches the sea, where it may split into
many branches and build a delta. The sun then lifts the water from the ocean, the wind carries it
inland as cloud, and the cycle starts again.
""".replace("\n", " ").strip()


@torch.no_grad()
def report(title: str, model: Any, tokens: Any) -> None:
    """Saves the model, and prints its size and the perplexity of what opens again."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        perplexity = from_pretrained(folder, device_map=DEVICE)(tokens, labels=tokens).loss.exp()
    print(f"{title:9} perplexity {perplexity:5.2f}, {size / 1e6:5,.0f} MB", flush=True)


def main() -> None:
    tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids.to(DEVICE)
    report("dense", from_pretrained(NAME), tokens)
    for format in "fp8_e4m3", "nvfp4", "int4":
        report(format, quantize_experts(from_pretrained(NAME, device_map=DEVICE), format), tokens)


if __name__ == "__main__":
    main()
