"""Measures the time and the memory that it takes to open a model with packed experts.

Run `python -m benchmarks.loading`. It needs a GPU, PyTorch, transformers and accelerate.
"""

import gc
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import torch
import transformers

from cublas_grouped.integrations import from_pretrained, quantize_experts

from . import report
from .report import Job, Row

LAYERS = 4  # of qwen3-30b, with its other sizes


def _open(format: str) -> Row:
    """Its ratio is the model's memory with one more layer of experts, over the peak."""
    gc.collect()
    config = transformers.Qwen3MoeConfig(num_hidden_layers=LAYERS, vocab_size=1024)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        quantize_experts(model, format).save_pretrained(folder)
        del model
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        model = from_pretrained(folder, device_map="cuda")
        seconds = time.perf_counter() - start
    held, peak = torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before
    layer = sum(x.packed.nbytes for x in model.model.layers[0].mlp.experts.parameters())
    mebibytes = {"model": held >> 20, "layer": layer >> 20, "peak": peak >> 20}
    return {"ratio": round((held + layer) / peak, 3), "seconds": round(seconds, 1), **mebibytes}


def models() -> Iterator[Job]:
    return ((format, partial(_open, format)) for format in ("fp8_e4m3", "int4"))


if __name__ == "__main__":
    report.main("loading", __doc__, models)
