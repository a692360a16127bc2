"""Which products the hopper kernel takes with an activation, an operand to gather or an adapter."""

from ..._core.activation import Activation
from ..._core.problem import Form, Product
from ..._cuda.device import Device
from ..._quant.formats import UNIT
from ..common.ragged_launch import RaggedLaunch, suits_epilogue, tokens_of
from . import fp8, gated, quantized, ragged

# A gathered operand is read once for each tile of the other, and more slowly than by TMA. Past so
# many columns of a layer's h, one pass that sorts a copy costs less.
_MOST_COLUMNS = {Form.ROWS: 2048, Form.K: 1536}


def _is_in_place(product: Product) -> bool:
    method = quantized if product.quantization else ragged
    is_16_bit = product.operand.size == 2 and not product.is_fp8
    return is_16_bit and product.has_sums and not method.copies(product)


def activates(product: Product, activation: Activation) -> bool:
    return _is_in_place(product) and suits_epilogue(product, activation)


def pays_to_gather(form: Form, columns: int) -> bool:
    return columns <= _MOST_COLUMNS[form]


def gathers(product: Product) -> bool:
    """Returns whether it can read the `gathered` operand, 16 bytes at a time."""
    tokens = tokens_of(product)
    return _is_in_place(product) and not (product.quantization or tokens.columns % 8)


def adds_terms(product: Product) -> bool:
    """Returns whether it can add any `low_rank` term to its sums, and that of any second stack."""
    factor, second = product.low_rank, product.second_b
    if factor and (factor.shape[1] % 4 or not factor.is_aligned(factor.dtype.size)):
        return False
    if second and not product.activation:  # which then has to start a stage's k
        has_half_of_k = second.shape[1] < product.b.shape[1]
        if not (has_half_of_k and second.shape[1] % UNIT == 0 and product.has_like_stacks):
            return False
    return _is_in_place(product)


def prepare(product: Product, device: Device) -> RaggedLaunch:
    if product.is_fp8:
        return fp8.Fp8Launch(product, device)
    if product.quantization:
        return quantized.QuantizedLaunch(product, device)
    kind = gated.GatedLaunch if gated.can_reorder_columns(product) else ragged.launch_class(product)
    return kind(product, device)
