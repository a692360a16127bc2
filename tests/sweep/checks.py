"""Repeats a call under a watchdog, and compares results."""

import faulthandler
import sys

import torch

BURSTS, CALLS_IN_A_BURST = 8, 3
SECONDS_TO_BUILD, SECONDS_TO_REPEAT = 300, 20


def watch(seconds):
    """Ends this process unless it is called again in time, as nothing else stops a hung kernel.

    pytest-xdist then fails the running test by its name, and starts another worker.
    """
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)


def _bits(x):
    return x.view(torch.int16 if x.itemsize == 2 else torch.int32)


def repeated(call, inputs):
    """Returns the tensors, by name, of `call(inputs[0])`, once all repeats have given their bits.

    The calls alternate between two inputs, and a burst has an odd number of them. So neither
    scratch memory nor a result starts with values that would hide a write which is late or missing.
    """
    firsts = [call(inputs[0])]
    watch(SECONDS_TO_REPEAT)
    firsts.append(call(inputs[1]))
    for burst in range(BURSTS):
        numbers = range(burst * CALLS_IN_A_BURST, (burst + 1) * CALLS_IN_A_BURST)
        _assert_same_bits({number: call(inputs[number % 2]) for number in numbers}, firsts)
    watch(SECONDS_TO_BUILD)
    return firsts[0]


def _assert_same_bits(repeats, firsts):
    for number, results in repeats.items():
        for name, first in firsts[number % 2].items():
            is_same = torch.equal(_bits(results[name]), _bits(first))
            assert is_same, f"{name} has other bits in repeat {number}"


def assert_close(got, exact, name, tolerance):
    """Holds the relative error to `tolerance`, and that of each row to five times as much.

    A row that is small by cancellation is held to the size of its matrix's other rows.
    """
    assert got.shape == exact.shape, name
    errors, sizes = (got - exact).norm(dim=-1), exact.norm(dim=-1)
    typical = sizes.square().mean(-1, keepdim=True).sqrt()
    wrong = (~(errors <= 5 * tolerance * sizes.maximum(typical))).nonzero()
    assert not len(wrong), (
        f"{len(wrong)} rows of {name} are wrong, the first at {wrong[0].tolist()}"
    )
    if got.numel() >= 64:  # fewer values may all be small by chance
        error = (errors.norm() / sizes.norm()).item()
        assert error <= tolerance, f"{name} has a relative error of {error:.2g}"
