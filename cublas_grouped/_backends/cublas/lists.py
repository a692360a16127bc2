"""Lists on cuBLAS."""

from ..._core.pairs import Pairs, Values
from ..._core.problem import HOST
from ..._cuda.device import Device
from ..._cuda.stream import Stream
from ..common import Copy, ListLaunch, staging
from . import ragged


def unsupported_reason(pairs: Pairs, device: Device) -> str | None:
    return ragged.unsupported_type(pairs.operand, device)


def copies(pairs: Pairs, values: Values) -> list[tuple[int, Copy]]:
    products = zip(pairs.positions.tolist(), pairs.products(values, HOST), strict=True)
    return [(position, copy) for position, product in products for copy in ragged.copies(product)]


def prepare(pairs: Pairs, device: Device, is_reused: bool) -> ListLaunch:
    rounds = pairs.rounds()

    def launch(values: Values, stream: Stream) -> None:
        for some in rounds:
            products = some.products(values, device.index)
            staging.run(products, list(map(ragged.copies, products)), stream, ragged.run_each)

    return launch
