"""Keeps clear of the faults that NVIDIA's release notes list for cuBLAS.

Versions are cuBLAS's own, and not the toolkit's. A number in brackets is a fault's in those notes.
"""

from functools import lru_cache

from ..._core.dtypes import Arithmetic, DType
from ..._core.errors import BackendError
from ..._cuda import cublas, cublas_lt
from ..._cuda.cublas import Shape
from ..._cuda.cublas_lt import Algorithm
from ..._cuda.device import Device
from ..._cuda.install import dotted

_FAULTY_ALGORITHM = 66  # the kernels for the tensor cores of compute capability 9 to 11
_LARGEST_ALIGNMENT = 256  # that cuBLASLt's heuristic takes into account


def grouped_gemm_refusal(device: Device) -> str | None:
    """Returns why cuBLASLt's grouped GEMM must not run on this card and release, if it must not."""
    generation = device.generation
    if generation not in (9, 10, 11):
        return "it needs compute capability 9, 10 or 11"
    version = device.cublas().version or ()
    if generation == 9:
        # From its start in 13.4 it could hang on a reused workspace [6456362], and gave wrong
        # results with alpha and beta on the host [6681084].
        is_sound, sound = version >= (13, 8), "13.8 or later"
    else:
        # 13.2 skipped groups with k = 0 [CUB-9529], 13.3 could find no algorithm [CUB-9657],
        # 13.5 and 13.6 could spoil a capture [6288786], and 13.7 brought wrong results [6798616].
        is_sound = version[:2] == (13, 4) or version >= (13, 8, 1)
        sound = "13.4, or 13.8.1 or later"
    return None if is_sound else f"this GPU needs cuBLAS {sound} for it, and has {dotted(version)}"


def has_faulty_gemms(arithmetic: Arithmetic, device: Device) -> bool:
    """Returns whether `cublasGemmEx` might pick an algorithm that gives wrong results.

    It cannot be told to leave one out, so such products take `sound_algorithm` through cuBLASLt.
    """
    return (
        arithmetic.has_wgmma
        and device.generation in (9, 10, 11)
        and (12, 6, 3) <= (device.cublas().version or ()) < (13, 8)
    )


@lru_cache(maxsize=1 << 14)
def sound_algorithm(
    device: Device, arithmetic: Arithmetic, result: DType, shape: Shape, alignments: tuple[int, ...]
) -> Algorithm:
    """Returns the fastest algorithm for one product that meets no listed fault's conditions.

    Args:
        alignments: Those of A, B and C, as `alignment_of` gives them.
    """
    # The faulty kernels overflow on a pitch of 2 GiB [CUB-9572]. They need 16-byte boundaries, so
    # with less the heuristic proposes others.
    size = arithmetic.operand.size
    has_large_pitch = max(shape.lda * size, shape.ldb * size, shape.ldc * result.size) >= 1 << 31
    a, b, c = (min(alignment, 8) for alignment in alignments) if has_large_pitch else alignments
    (found,) = cublas_lt.algorithms(
        device, cublas.types_of(arithmetic, result), shape, None, 1,
        MIN_ALIGNMENT_A_BYTES=a, MIN_ALIGNMENT_B_BYTES=b,
        MIN_ALIGNMENT_C_BYTES=c, MIN_ALIGNMENT_D_BYTES=c,
    )  # fmt: skip
    if found.setting("ID") != _FAULTY_ALGORITHM:
        return found
    if has_large_pitch:
        raise BackendError(
            f"cuBLAS {dotted(device.cublas().version or ())} gives wrong results for a matrix "
            "whose lines are 2 GiB apart. Install cuBLAS 13.8 or later."
        )
    parts = proposed = found.setting("SPLITK_NUM")
    while _is_badly_split(shape.k, parts):
        parts -= 1
    if parts != proposed:
        found.split(parts)
    return found


def alignment_of(address: int) -> int:
    """Returns the largest power of two that divides an address, as far as it matters."""
    return min(address & -address, _LARGEST_ALIGNMENT) or _LARGEST_ALIGNMENT


def _is_badly_split(k: int, splits: int) -> bool:
    """Returns whether the parts of k leave a remainder, and may each be whole stages [6580689].

    The remainder is then left out of the sum. Every stage is a multiple of 8 deep.
    """
    return splits > 1 and k % splits != 0 and k // splits % 8 == 0
