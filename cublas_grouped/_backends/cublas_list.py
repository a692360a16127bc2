"""Lists on cuBLAS."""

from collections.abc import Callable

from .._cuda.device import Device
from .._cuda.stream import Stream
from .._pairs import Pairs, Values
from .._problem import HOST
from . import cublas, staging
from .staging import Copy


def refusal(pairs: Pairs, device: Device) -> str | None:
    return cublas.type_refusal(pairs.operand, device)


def copies(pairs: Pairs, values: Values) -> list[tuple[int, Copy]]:
    products = zip(pairs.positions.tolist(), pairs.products(values, HOST), strict=True)
    return [(position, copy) for position, product in products for copy in cublas.copies(product)]


def prepare(pairs: Pairs, device: Device) -> Callable[[Values, Stream], None]:
    turns = pairs.turns()

    def launch(values: Values, stream: Stream) -> None:
        for turn in turns:
            products = turn.products(values, device.index)
            staging.run(products, list(map(cublas.copies, products)), stream, cublas.run_each)

    return launch
