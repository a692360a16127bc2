"""Times whole layers beside SonicMoE and Humming. Run `python -m benchmarks.fused_peers`.

Needs a GPU, PyTorch and those two. The manual's page on performance says how to install them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

import cublas_grouped as cg

from . import layers, report, timing
from .layers import Layer
from .report import Job, Row
from .training import assert_agree

_SERVED_TOKENS = 1, 16, 64, 256, 1024, 4096
_MOST_ERROR = {None: 0.008, "fp8": 0.06}  # by the precision, with room for Humming's


def _inputs(layer: Layer) -> list[torch.Tensor]:
    """Returns the tokens, their experts and their weights, in the types that the peers need."""
    x, ids, weights = layer.inputs()
    return [x, ids.int(), weights.float()]


def _eager_or_in_a_graph(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Returns each contender's time both ways, and under its plain name the shorter."""
    contenders = {}
    for name, call in calls.items():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call()
        contenders |= {f"{name}, eager": [call], f"{name}, graph": [graph.replay]}
    times = timing.measure(contenders)
    return times | {name: min(times[f"{name}, eager"], times[f"{name}, graph"]) for name in calls}


def _assert_same_gradients(ours: Sequence[Any], theirs: Sequence[Any]) -> None:
    from .sonic_layer import interleaved

    dx, dweights, dw_in, dw_out = ours
    for got, expected in zip((dx, dweights, interleaved(dw_in), dw_out), theirs, strict=True):
        assert_agree(got, expected, 2**-6)


def _against_sonic(layer: Layer, has_backward: bool) -> Row:
    from . import sonic_layer

    (w_in, w_out), (x, ids, weights) = layer.weights(), _inputs(layer)
    contenders = {
        "ours": (layers.run_layer, [w_in, w_out]),
        "theirs": (sonic_layer.run, [sonic_layer.interleaved(w_in), w_out]),
    }
    calls, errors, dy = {}, {}, torch.randn_like(x)
    for name, (run, matrices) in contenders.items():
        leaves = [each.requires_grad_(has_backward) for each in (x, weights, *matrices)]
        call = partial(run, matrices, x, ids, weights)
        errors[name] = layers.layer_error(call(), [w_in, w_out], x, ids, weights)
        calls[name] = partial(layers.run_step, call, leaves, dy) if has_backward else call
    if has_backward:
        _assert_same_gradients(calls["ours"](), calls["theirs"]())
    peaks = {name: layers.peak_mebibytes(call) for name, call in calls.items()}
    return report.against(_eager_or_in_a_graph(calls)) | {"errors": errors, "mebibytes": peaks}


def sonic_forward() -> Iterator[Job]:
    return ((layer.name, partial(_against_sonic, layer, False)) for layer in layers.load("train"))


def sonic_step() -> Iterator[Job]:
    return ((layer.name, partial(_against_sonic, layer, True)) for layer in layers.load("train"))


@lru_cache(maxsize=1)
def _served(layer: Layer, format: str, precision: str | None) -> tuple[dict[str, Any], list[Any]]:
    """Returns both contenders on the same quantized weights, and the values of those."""
    from . import humming_layer

    matrices = [cg.quantize(w.mT, format) for w in layer.weights()]
    contenders = {
        "ours": partial(layers.run_layer, matrices, precision=precision),
        "theirs": humming_layer.Layer(matrices, rounds_rows=precision == "fp8"),
    }
    return contenders, [w.dequantize().mT for w in matrices]


def _against_humming(layer: Layer, tokens: int, format: str, precision: str | None) -> Row:
    contenders, dense = _served(layer, format, precision)
    draws = [_inputs(layer._replace(tokens=tokens)) for _ in range(4)]
    calls = {name: [partial(run, *draw) for draw in draws] * 2 for name, run in contenders.items()}
    errors = {
        name: layers.layer_error(run(*draws[0]), dense, *draws[0], _MOST_ERROR[precision])
        for name, run in contenders.items()
    }
    return report.against(layers.in_graphs(calls)) | {"errors": errors}


def _serving(precision: str | None, *formats: str) -> Iterator[Job]:
    layer = layers.load("train")[0]
    for format in formats:
        for tokens in _SERVED_TOKENS:
            yield f"{format}/{tokens}", partial(_against_humming, layer, tokens, format, precision)


def humming() -> Iterator[Job]:
    return _serving(None, "fp8_e4m3", "mxfp4")


def humming_fp8() -> Iterator[Job]:
    return _serving("fp8", "fp8_e4m3")


def humming_fp8_on_4_bits() -> Iterator[Job]:
    return _serving("fp8", "mxfp4")


if __name__ == "__main__":
    sections = sonic_forward, sonic_step, humming, humming_fp8, humming_fp8_on_4_bits
    report.main("fused_peers", __doc__, *sections)
