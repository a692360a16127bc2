"""Which products the portable kernel takes with an activation, and with rows to gather."""

from ..._core.activation import Activation
from ..._core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ..._core.problem import Form, Product
from ..._cuda.device import Device
from ..common.ragged_launch import RaggedLaunch, suits_epilogue
from . import ragged


def activates(product: Product, activation: Activation) -> bool:
    is_read = product.is_decodable or not product.quantization
    is_in_place = is_read and product.has_sums and not (product.is_fp8 or ragged.copies(product))
    return (
        is_in_place
        and product.operand in (FLOAT16, BFLOAT16, FLOAT32)
        and suits_epilogue(product, activation)
    )


def pays_to_gather(form: Form, columns: int) -> bool:
    return form is Form.ROWS


def gathers(product: Product) -> bool:
    """Returns whether it can read the tokens themselves.

    Without an activation it would also put each result where its row came from.
    """
    return product.activation is not None and ragged.readings(product)[0].k_major


def adds_terms(product: Product) -> bool:
    return False


def prepare(product: Product, device: Device) -> RaggedLaunch:
    return ragged.PortableLaunch(product, device)
