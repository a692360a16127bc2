"""A few rows that pick their matrix, in one launch and without a sort."""

from ..._core.dtypes import COMPLEX, DOUBLES, Arithmetic, DType
from ..._core.problem import Product, ceil_div
from ..._cuda.compiler import Variant
from ..._cuda.device import Device
from ..._cuda.launch import Launcher
from ..common import ragged_launch
from ..common.passes import id_type
from ..common.ragged_launch import RaggedLaunch, strides_with_groups
from ..common.structs import Matrices
from .ragged import readings

_THREADS, _WARP = 512, 32
_BLOCK_BYTES = 128 << 10  # of b, which take a multiprocessor about as long as a launch
_LONGEST_K = 16384

# Each row reads its whole matrix. Up to here that takes less than the launches of a sort, and past
# here a block's waits for memory no longer overlap those of all others.
_ALL_BYTES, _BLOCKS_EACH = 32 << 20, 8


def _tile_columns(product: Product) -> int:
    (_, k, columns), count = product.b.shape, 16 // product.operand.size
    if readings(product)[1].k_major:
        return _THREADS >> min(k // count - 1, _WARP - 1).bit_length()
    lanes = min(ceil_div(columns, count), max(_BLOCK_BYTES // (16 * k), 2), _WARP)
    return count << (lanes - 1).bit_length()


def most_rows(product: Product, device: Device) -> int:
    """Returns how many rows at most the kernel takes. `a` has to be contiguous."""
    (_, k, columns), operand = product.b.shape, product.operand
    if (
        product.arithmetic is Arithmetic.TF32
        or operand in (*COMPLEX, *DOUBLES)
        or product.quantization
        or k > _LONGEST_K
        or ragged_launch.element_copies(product)
        or readings(product)[1].load_bytes < 16
    ):
        return 0
    blocks: int = ceil_div(columns, _tile_columns(product))
    by_bytes = _ALL_BYTES // (k * columns * operand.size)
    return min(by_bytes, _BLOCKS_EACH * device.multiprocessors // blocks)


def variant(ids: DType, operand: DType, result: DType, k_major: bool) -> Variant:
    types = {"ID": id_type(ids), "OPERAND": operand, "RESULT": result}
    return Variant.of("gather_few_rows", **types, K_MAJOR=int(k_major))


class FewRows(RaggedLaunch):
    """Launches the kernel. It takes contiguous ids in place of sizes."""

    def __init__(self, product: Product, device: Device, ids: DType) -> None:
        super().__init__(product)
        self._a = Matrices(0, *strides_with_groups(product.a))
        self._b = Matrices(0, *strides_with_groups(product.b.transposed()))
        tiling = self._tiling
        tiling.tile_columns = _tile_columns(product)
        tiling.column_tiles = ceil_div(tiling.columns, tiling.tile_columns)
        kernel = variant(ids, product.operand, product.out.dtype, readings(product)[1].k_major)
        parameters = self._a, self._b, self._problem
        self._launcher = Launcher(kernel, device, parameters, 0, _THREADS, use_pdl=True)

    def _set_operands(self, length: int, a: int, b: int) -> Launcher:
        self._a.data, self._b.data = a, b
        self._launcher.configuration.blocks = length * self._tiling.column_tiles
        return self._launcher
