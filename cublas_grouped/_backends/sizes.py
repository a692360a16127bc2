"""Describes a ragged product's sizes to a kernel."""

from .._cuda.stream import Stream
from .._problem import HOST, Product

SIZES_FORMAT = "Q qQHHII I"  # `GroupSizes` in groups.cuh: the address, the layout, the length


def address(product: Product, stream: Stream) -> int:
    """Sizes on the host are uploaded."""
    sizes = product.sizes
    assert sizes is not None
    return stream.upload(sizes.array.tobytes()) if sizes.device == HOST else sizes.pointer


def layout(product: Product) -> tuple[int, ...]:
    sizes = product.sizes
    assert sizes is not None
    (stride,), width = sizes.strides, sizes.dtype.size if sizes.shape[0] else 0
    load_bytes = width if width and sizes.is_aligned(width) else 1
    groups = product.b.shape[0]
    return stride, sizes.dtype.max_integer, width, load_bytes, product.are_offsets, groups
