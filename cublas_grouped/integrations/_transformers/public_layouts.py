"""Chooses the checkpoint layout for experts that did not come from one.

That is compressed-tensors', but for FP8 in blocks of 128 × 128. transformers cannot read such
experts from it, whereas it reads them from the layout of DeepSeek and Qwen.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._arguments.checkpoints.configs import WHOLE, Scheme
from ..._arguments.checkpoints.writers import Kind, Template
from ..._core.problem import ceil_div
from ..._quant.formats import FP8, UNIT, Block
from .._torch.tensor import Storage
from .names import Piece, module_of

FORMATS = {
    "fp8_e4m3": "float-quantized",
    "int8": "pack-quantized",
    "int4": "pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
}
_SCALE_TYPES = {"nvfp4": "float8_e4m3fn", "mxfp4": "uint8"}

Templates = dict[str, list[Template]]  # for each parameter, one for each of its pieces


def choose(
    packed: Mapping[str, Storage], pieces: Mapping[str, list[Piece]], dense_layers: list[str]
) -> tuple[Templates, dict[str, Any]]:
    """Returns the templates of the packed parameters, and the config that describes them."""
    are_fp8_blocks = all(stored_as.layout.format is FP8 for stored_as in packed.values())
    if are_fp8_blocks and all(map(_keeps_blocks_whole, pieces.values())):
        return _as_fp8(packed, pieces, dense_layers)

    templates: Templates = {}
    targets: defaultdict[tuple[str, Block, bool], list[str]] = defaultdict(list)
    for key, stored_as in packed.items():
        block = _block_for(stored_as, pieces[key], [each.layout.k for each in packed.values()])
        templates[key] = [_compressed_template(stored_as, block, piece.n) for piece in pieces[key]]
        scheme = stored_as.layout.format.public_name, block, stored_as.layout.format.has_zeros
        targets[scheme] += map(_pattern_of, pieces[key])
    groups = [_group(*scheme, own) for scheme, own in targets.items()]
    formats = {group["format"] for group in groups}
    return templates, {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": [],
    }


def _keeps_blocks_whole(pieces: list[Piece]) -> bool:
    return not any(piece.n % FP8.scale_columns for piece in pieces[:-1])


def _grid(block: Block, k: int, n: int) -> tuple[int, ...]:
    """Returns the shape of a matrix's scales."""
    axes = zip((n, k), block[::-1], strict=True)
    return tuple(1 if step == WHOLE else ceil_div(extent, step) for extent, step in axes)


def _as_fp8(
    packed: Mapping[str, Storage], pieces: Mapping[str, list[Piece]], dense_layers: list[str]
) -> tuple[Templates, dict[str, Any]]:
    def template(k: int, n: int) -> Template:
        kinds = {"weight": Kind("float8_e4m3fn", (n, k))}
        kinds["weight_scale_inv"] = Kind("float32", _grid(FP8.block, k, n))
        return Template(Scheme("fp8"), FP8.public_name, FP8.block, n, kinds, {})

    templates = {
        key: [template(stored_as.layout.k, piece.n) for piece in pieces[key]]
        for key, stored_as in packed.items()
    }
    return templates, {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(FP8.block),
        "modules_to_not_convert": dense_layers,
    }


def _block_for(stored_as: Storage, pieces: list[Piece], all_k: list[int]) -> Block:
    """Returns the weights' own block, or a smaller one that repeats its scales.

    compressed-tensors needs groups that divide K, and transformers one size for all experts. It
    takes one scale for a whole matrix only as one for each column.
    """
    along_k, along_n = stored_as.block
    if along_k != WHOLE and along_n > 1 and not any(piece.n % along_n for piece in pieces[:-1]):
        return stored_as.block
    common = along_k if along_k == WHOLE else math.gcd(along_k, *all_k)
    return common if common % (UNIT // 2) == 0 else along_k, 1


def _compressed_template(stored_as: Storage, block: Block, n: int) -> Template:
    format, k = stored_as.layout.format, stored_as.layout.k
    name, grid, constants = format.public_name, _grid(block, k, n), {}
    kinds = {"weight_scale": Kind(_SCALE_TYPES.get(name, "float32"), grid)}
    if name == FP8.public_name:
        kinds["weight"] = Kind("float8_e4m3fn", (n, k))
    elif format.element is None:
        kinds["weight_packed"] = Kind("int32", (n, ceil_div(k * format.bits, 32)))
        constants["weight_shape"] = np.array([n, k], np.int64)
    else:
        kinds["weight_packed"] = Kind("uint8", (n, k // 2))
    if format.has_zeros:
        kinds["weight_zero_point"] = Kind("int32", (ceil_div(n * format.bits, 32), grid[1]))
    if format.has_factors:
        kinds["weight_global_scale"] = Kind("float32", (1,))
    return Template(Scheme("compressed-tensors"), name, block, n, kinds, constants)


def _pattern_of(piece: Piece) -> str:
    """Returns compressed-tensors' pattern for the modules of a piece, whichever expert's."""
    first, last = (module_of(key).split(".") for key in (piece.keys[0], piece.keys[-1]))
    parts = (re.escape(a) if a == b else r"\d+" for a, b in zip(first, last, strict=True))
    return "re:" + r"\.".join(parts) + "$"


def _group(format: str, block: Block, has_zeros: bool, targets: list[str]) -> dict[str, Any]:
    """Returns one of a config's `config_groups`."""
    along_k, along_n = block
    weights: dict[str, Any] = {
        "num_bits": 4 if format.endswith("4") else 8,
        "type": "int" if format.startswith("int") else "float",
        "symmetric": not has_zeros,
    }
    if along_n > 1:
        weights |= {"strategy": "block", "block_structure": [along_n, along_k]}
    elif along_k == WHOLE:
        weights |= {"strategy": "channel"}
    else:
        strategy = "tensor_group" if format == "nvfp4" else "group"
        weights |= {"strategy": strategy, "group_size": along_k}
    if format in _SCALE_TYPES:
        weights["scale_dtype"] = f"torch.{_SCALE_TYPES[format]}"
    return {"targets": targets, "weights": weights, "format": FORMATS[format]}
