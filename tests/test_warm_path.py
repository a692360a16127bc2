"""A warm call asks nothing of the device, builds nothing and waits for nothing. Needs no GPU."""

import json

import pytest
from processes import run

# Each of these only enqueues work, or reads what the driver knows on the host.
CHEAP = {
    "cuCtxGetCurrent", "cuCtxPopCurrent_v2", "cuCtxPushCurrent_v2", "cuEventQuery", "cuEventRecord",
    "cuLaunchKernelEx", "cuMemcpyHtoDAsync_v2", "cuStreamGetId", "cuStreamIsCapturing",
    "cuTensorMapEncodeTiled", "cuTensorMapReplaceAddress", "cuThreadExchangeStreamCaptureMode",
}  # fmt: skip


@pytest.fixture(scope="module")
def used():
    pytest.importorskip("cupy"), pytest.importorskip("cuda.bindings")
    return {name: set(calls) for name, calls in json.loads(run("tests/fake_gpu.py")).items()}


def test_the_recorder_sees_what_a_cold_call_does(used):
    assert {"cudaDeviceGetAttribute", "build", "cuStreamSynchronize"} <= used["cold hopper"]


def test_warm_calls_with_new_lengths_and_addresses(used):
    warm = {name: calls for name, calls in used.items() if name.startswith("warm")}
    assert len(warm) == 11 and all("cuLaunchKernelEx" in calls for calls in warm.values())
    assert {name: calls - CHEAP for name, calls in warm.items() if calls - CHEAP} == {}


@pytest.mark.parametrize("name", ["hopper", "portable", "gradient", "quantized"])
def test_a_known_layer_is_not_validated_again(used, name):
    assert "cuCtxPushCurrent_v2" not in used[f"warm {name}"]
