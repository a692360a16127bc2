"""Quantized weights as a module's parameter: whatever is done to it takes effect, or raises."""

import copy
import io
import operator
import os

import numpy as np
import processes
import pytest

import cublas_grouped as cg
from cublas_grouped.integrations import as_parameter

torch = pytest.importorskip("torch")

SIZES = [2, 0, 3]


class Layer(torch.nn.Module):
    def __init__(self, format="int4", seed=0, groups=3, **options):
        super().__init__()
        dense = torch.randn(groups, 128, 8, generator=torch.Generator().manual_seed(seed))
        self.w = as_parameter(cg.quantize(dense, format, **options))
        self.scale = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        return cg.ragged_matmul(x * self.scale, self.w, SIZES[-len(self.w) :])


def rows(device="cpu"):
    return torch.arange(5 * 128.0, device=device).cos().view(5, 128)


def assert_runs_as(layer, values):
    expected = cg.ragged_matmul(rows(), values.cpu(), SIZES[-len(values) :])
    torch.testing.assert_close(layer(rows(layer.w.device)).cpu(), expected)


def test_it_is_moved_copied_and_saved_with_its_module(format, device):
    layer = Layer(format)
    values, file = layer.w.dequantize(), io.BytesIO()
    assert [(k, x.requires_grad) for k, x in layer.named_parameters()] == [("w", 0), ("scale", 1)]
    moved = copy.deepcopy(layer).double().to(device).float()
    layer.w.copy_(torch.zeros(()))
    assert moved.w.packed.device.type == device and not layer(rows()).any()
    assert_runs_as(moved, values)

    torch.save(moved.state_dict(), file)
    assert b"cublas_grouped._" not in file.getvalue() and b"integrations._" not in file.getvalue()
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True))
    assert_runs_as(layer, values)
    empty = Layer(format, seed=1).to("meta").to_empty(device=device)
    empty.load_state_dict(layer.state_dict())
    assert_runs_as(empty, values)


def test_a_stored_state_dict_opens():
    state = torch.load(processes.ROOT / "tests/parameter_v1.pt", weights_only=False)
    assert state["w"].equal(torch.full((2, 3, 4), 7.0))
    assert state["transposed"].equal(torch.full((2, 4, 3), 7.0))


def test_single_experts_can_be_written():
    layer, other = Layer(), Layer(seed=1)
    values = torch.stack([other.w.dequantize()[2], layer.w.dequantize()[1], torch.ones(128, 8)])
    with torch.inference_mode():
        layer.w[0] = other.w[2]
        layer.w.data.mT[2:].copy_(torch.ones(1, 8, 128))
    assert_runs_as(layer, values)
    layer.w.data = other.w
    assert_runs_as(layer, other.w.dequantize())


WRITES = {
    "add": lambda w: w.add_(1),
    "a column": lambda w: w[:, :, 0].zero_(),
    "a row": lambda w: w[0, :1].copy_(torch.ones(1, 8)),
    "+=": lambda w: operator.iadd(w, 1),
    "flat": lambda w: w.view(-1).mul_(2),
    "bits": lambda w: w.view(torch.int32).zero_(),
    "a mask": lambda w: w.__setitem__(torch.tensor([True, False, True]), 0),
    "out": lambda w: torch.neg(torch.ones(3, 128, 8), out=w),
    "several": lambda w: torch._foreach_zero_([w]),
    "init": torch.nn.init.normal_,
    "data": lambda w: setattr(w, "data", torch.ones(3, 128, 8)),
    "codes": lambda w: w.copy_(torch.ones(3, 128, 8, dtype=torch.int8)),
    "another format": lambda w: w.copy_(Layer("mxfp4").w),
    "another block": lambda w: w.copy_(Layer(block=(64, 1)).w),
    "nan": lambda w: w.copy_(torch.full((3, 128, 8), torch.nan)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_any_other_write_raises_and_changes_nothing(write, mode):
    values = (layer := Layer()).w.dequantize()
    with mode(), pytest.raises((RuntimeError, TypeError, ValueError), match=r"[qQ]uantized|NaN"):
        WRITES[write](layer.w)
    assert_runs_as(layer, values)


READS = [
    lambda w: w + 1,
    lambda w: w[1, 5:9].T,
    lambda w: w.mT.reshape(-1, 4)[3],
    lambda w: w.permute(2, 0, 1).contiguous(),
    lambda w: w[torch.tensor([2, 2, 0])],
    lambda w: torch.cat(w.chunk(2, 2), 1),
    lambda w: torch.nn.functional.linear(rows(), w[0].T),
    torch.zeros_like,
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READS)
def test_other_operators_read_its_values(read, mode):
    w = Layer("nvfp4").w
    with mode():
        torch.testing.assert_close(read(w) + 0, read(w.dequantize()))


def test_it_is_frozen_and_a_backward_pass_notices_a_change():
    y = (layer := Layer())(rows())
    layer.load_state_dict(Layer(seed=1).state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()
    with pytest.raises(TypeError, match="frozen"):
        layer.requires_grad_(True)(rows())


def test_a_transposed_one_needs_trans_b():
    weights = cg.quantize(torch.randn(2, 32, 32), "mxfp4")
    call = torch.randn(3, 32), torch.ones(3, 1, dtype=torch.int32), torch.ones(3, 1)

    def layer(w, **options):
        return cg.moe(call[0], w, w, *call[1:], activation="relu", **options)

    transposed = as_parameter(weights, transposed=True)
    assert layer(transposed, trans_b=True).equal(layer(weights))
    assert layer(transposed.mT).equal(layer(weights))
    for w, trans_b in (transposed, False), (as_parameter(weights), True):
        with pytest.raises(ValueError, match=r"Pass their \.mT"):
            layer(w, trans_b=trans_b)
    with pytest.raises(TypeError, match="made from PyTorch's tensors"):
        as_parameter(cg.quantize(np.ones((1, 1, 1)), "int8"))


@pytest.mark.skipif(torch.__version__ < "2.11", reason="earlier compilers break the graph")
def test_a_compiled_module_follows_new_weights(device):
    layer, other = Layer().to(device), Layer(seed=1)
    layer.compile(fullgraph=True, backend="aot_eager")
    assert_runs_as(layer, layer.w.dequantize())
    layer.load_state_dict(other.state_dict())
    assert_runs_as(layer, other.w.dequantize())


def on_each_rank(folder):
    """Three experts leave one rank with fewer than the other."""
    from torch.distributed import checkpoint, fsdp, tensor

    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh, whole = tensor.init_device_mesh("cpu", (2,)), Layer("nvfp4", groups=2)

    sharded = tensor.distribute_tensor(Layer("nvfp4", seed=rank).w, mesh, [tensor.Shard(0)])
    assert len(sharded.to_local().packed) == 2 - rank
    assert sharded.full_tensor().packed.equal(Layer("nvfp4").w.packed)

    torch.nn.parallel.DistributedDataParallel(copied := Layer("nvfp4"))
    assert copied.w.packed.equal(Layer("nvfp4").w.packed)

    def gradient(layer):
        layer(rows()).square().sum().backward()
        return layer.scale.grad

    with pytest.raises(ValueError, match="cannot be shared equally"):
        fsdp.fully_shard(Layer(), mesh=mesh)(rows())
    layer, other = (fsdp.fully_shard(Layer("nvfp4", seed, 2), mesh=mesh) for seed in (0, 1))
    assert len(layer.w.to_local().packed) == 1
    torch.testing.assert_close(gradient(layer).full_tensor(), gradient(whole))
    gradient(other)
    other.reshard()
    checkpoint.save(layer.state_dict(), checkpoint_id=f"{folder}/saved")
    checkpoint.load(other.state_dict(), checkpoint_id=f"{folder}/saved")
    assert_runs_as(other, whole.w.dequantize())
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.11", reason="it needs FSDP2 on the CPU")
def test_it_is_sharded_as_bytes(tmp_path):
    script = f"from {__name__} import on_each_rank; on_each_rank({str(tmp_path)!r})"
    processes.on_ranks(2, "-c", script)
