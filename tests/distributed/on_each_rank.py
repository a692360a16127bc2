"""What each rank of a group checks. `main` joins the group and runs the functions that it names."""

import os
import sys
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cublas_grouped as cg
from cublas_grouped import distributed

HIDDEN, INNER, EACH = 32, 32, 3
OF_TOKENS = "x", "expert_ids", "expert_weights"


def main(device, store, *names):
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend, patience = "nccl" if device == "cuda" else "gloo", timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{store}", patience, ranks, rank)
    for name in names:
        globals()[name](device)
    dist.barrier()
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads may abort an interpreter that shuts down


class Whole:
    """Holds a layer with the tokens and the experts of all ranks. Each rank makes the same one."""

    def __init__(self, device, tokens=None, top_k=3, dtype=torch.float64, ids=None, biases=True):
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.tokens = tokens or [5 + 4 * rank for rank in range(self.ranks)]
        count, experts = sum(self.tokens), EACH * self.ranks
        torch.manual_seed(count)
        shapes = {
            "x": (count, HIDDEN), "expert_weights": (count, top_k), "dy": (count, HIDDEN),
            "w_in": (experts, HIDDEN, 2 * INNER), "w_out": (experts, INNER, HIDDEN),
        }  # fmt: skip
        if biases:
            shapes |= {"bias_in": (experts, 2 * INNER), "bias_out": (experts, HIDDEN)}
        self.arrays = {name: (torch.randn(s) / 3).to(device, dtype) for name, s in shapes.items()}
        self.arrays["expert_ids"] = torch.randint(*ids or (0, experts), (count, top_k)).to(device)
        self.dy = self.arrays.pop("dy")

    def own(self, name, x):
        """Returns this rank's part of an array."""
        parts = x.split(self.tokens) if name in (*OF_TOKENS, "y") else x.chunk(self.ranks)
        return parts[self.rank].detach().clone()

    def share(self):
        return {name: self.own(name, x) for name, x in self.arrays.items()}

    def check(self, layer=distributed.moe, in_one_process=cg.moe, tolerance=1e-10):
        """Holds this rank's result and gradients to their parts of those in one process."""
        expected = step(in_one_process, self.arrays, self.dy)
        got = step(layer, self.share(), self.own("y", self.dy))
        assert got.keys() == expected.keys()
        for name, values in got.items():
            own, bound = self.own(name, expected[name]), tolerance * expected[name].abs().max()
            torch.testing.assert_close(values, own, rtol=0, atol=float(bound), msg=name)
        return got


def step(layer, arrays, dy):
    leaves = {k: x.detach().requires_grad_() for k, x in arrays.items() if x.is_floating_point()}
    y = layer(**arrays | leaves)
    y.backward(dy.to(y.dtype))
    return {"y": y.detach(), **{name: x.grad for name, x in leaves.items() if x.grad is not None}}


def routings(device):
    """Returns layers whose tokens go every way that they can."""
    ranks = dist.get_world_size()
    return [
        Whole(device),  # with another number of tokens on each rank
        Whole(device, top_k=1),
        Whole(device, top_k=8, biases=False),
        Whole(device, tokens=[0, *[7] * (ranks - 1)] if ranks > 1 else [1]),
        Whole(device, ids=(0, EACH)),  # so that the experts of all other ranks get nothing
        Whole(device, ids=(-2 * EACH * ranks, 3 * EACH * ranks)),  # most are padding
        Whole(device, ids=(-1, EACH * ranks + 1)),
    ]


def any_routing(device):
    for whole in routings(device):
        assert len(whole.check()) == len(whole.arrays)

    whole = Whole(device)
    with torch.inference_mode():
        y = distributed.moe(**whole.share())
    torch.testing.assert_close(y, whole.own("y", cg.moe(**whole.arrays)))

    # No slot at all is anybody's, and the weights of such slots may be anything.
    share = Whole(device, ids=(-2, 0)).share()
    share["expert_weights"].fill_(torch.nan)
    assert not any(x.any() for x in step(distributed.moe, share, share["x"]).values())
    empty = {name: x[:0] if name in OF_TOKENS else x for name, x in share.items()}
    assert not any(x.any() for x in step(distributed.moe, empty, empty["x"]).values())


def options(device):
    def both(change, tolerance=1e-10, **settings):
        for top_k in 1, 3:
            layers = (partial(change, layer) for layer in (distributed.moe, cg.moe))
            Whole(device, top_k=top_k, **settings).check(*layers, tolerance)

    def apart(layer, w_in, w_out, **given):
        return layer(w_in=w_in.mT.chunk(2, 1), w_out=w_out.mT, **given, trans_b=True)

    def with_an_adapter(layer, w_in, w_out, **given):
        packed = cg.quantize(w_in.detach(), "mxfp4")
        return layer(w_in=cg.LoRA(packed, w_out[..., :4], w_in[:, :4], 2.0), w_out=w_out, **given)

    def with_two_axes(layer, **given):
        return layer(**given | {name: given[name][None] for name in OF_TOKENS})[0]

    def under_autocast(layer, **given):
        with torch.autocast(device, torch.bfloat16):
            return layer(**given)

    def accumulating(layer, w_in, w_out, **given):
        w_in.grad, w_out.grad = sums = torch.ones_like(w_in), torch.ones_like(w_out)
        return layer(w_in=w_in.detach(), w_out=w_out.detach(), **given, accumulate_into=sums)

    both(apart)
    both(with_two_axes)
    both(lambda layer, **given: layer(**given, activation=lambda h: h[:, ::2].sin()))
    both(lambda layer, x, **given: layer(x.detach(), **given))
    both(lambda layer, expert_ids, **given: layer(expert_ids=expert_ids.tolist(), **given))
    both(lambda layer, **given: layer(**given), 0.03, dtype=torch.bfloat16)
    both(with_an_adapter, 0.03, dtype=torch.bfloat16)
    both(under_autocast, 0.03, dtype=torch.float32)
    both(accumulating, 1e-5, dtype=torch.float32)


def checkpointed(device):
    selective = {"context_fn": partial(create_selective_checkpoint_contexts, [])}
    for settings in {}, selective:
        layer = partial(checkpoint, distributed.moe, use_reentrant=False, **settings)
        for whole in routings(device):
            whole.check(layer)


def compiled(device, backend="aot_eager"):
    for is_whole in True, False:
        torch.compiler.reset()
        layer = torch.compile(distributed.moe, fullgraph=is_whole, backend=backend)
        for whole in routings(device)[3:6]:
            whole.check(layer)

        share = Whole(device).share()
        with pytest.raises(ValueError, match=r"w_out|has a bad argument"):
            layer(**share | {"w_out": share["w_out"][:, 1:]} if is_last() else share)
        Whole(device).check(layer)


compiled_by_inductor = partial(compiled, backend="inductor")


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def bad_arguments(device):
    """Only the last rank has one. All raise, and the group is still in step afterwards."""
    whole = Whole(device)
    share, others = whole.share(), f"Rank {whole.ranks - 1} of the group has a bad argument"
    fewer = {name: x[1:] for name, x in share.items() if name not in OF_TOKENS}
    for error, words, change in [
        (ValueError, "w_out", {"w_out": share["w_out"][:, 1:]}),
        (TypeError, "expert_ids", {"expert_ids": share["expert_weights"]}),
        (TypeError, "x is of type NoneType", {"x": None}),
        (TypeError, "first_expert is given", {"first_expert": 0}),
        (ValueError, "activation", {"activation": "swish"}),
        (ValueError, "backend", {"backend": "fastest"}),
        (TypeError, "accumulate_into", {"accumulate_into": (share["w_in"], share["w_out"])}),
        (ValueError, "at least one", {name: x[:0] for name, x in fewer.items()}),
    ]:
        with (
            pytest.raises(error, match=words) if is_last() else pytest.raises(ValueError) as caught
        ):
            distributed.moe(**share | change if is_last() else share)
        assert (others in str(caught.value)) != is_last()

    for words, change in [
        (f"the number of experts that each holds, but have 3, {'3, ' * (whole.ranks - 2)}2", fewer),
        ("top_k", {name: share[name][:, 1:] for name in OF_TOKENS[1:]}),
        ("the type of x, but have float64.*float32", {"x": share["x"].float()}),
        ("whether x needs a gradient", {"x": share["x"].clone().requires_grad_()}),
        ("whether anything needs", {"w_in": share["w_in"].clone().requires_grad_()}),
    ]:
        with pytest.raises(ValueError, match=f"The ranks must agree on {words}"):
            distributed.moe(**share | change if is_last() else share)
    whole.check()


@contextmanager
def messages():
    """Gives a list of what is handed to each collective."""
    sent = []

    class Listening(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "c10d" in operator.namespace and "wait" not in operator.__name__:
                sent.append(args[operator.namespace == "c10d"])  # which takes its result first
            return operator(*args, **kwargs or {})

    with Listening():
        yield sent


def bytes_sent(device):
    whole = Whole(device, top_k=6, dtype=torch.bfloat16, ids=(-1, EACH * dist.get_world_size()))
    owners = [set(row) - {-1} for row in (whole.arrays["expert_ids"] // EACH).tolist()]
    mine = whole.own("x", torch.arange(len(owners))).tolist()
    leaving = [token for rank in range(whole.ranks) for token in mine if rank in owners[token]]
    arriving = sum(whole.rank in each for each in owners)
    assert len(leaving) < (whole.share()["expert_ids"] >= 0).sum()

    with messages() as sent:
        step(distributed.moe, whole.share(), whole.own("y", whole.dy))
    header, tokens, *_ = sent
    assert torch.equal(tokens, whole.arrays["x"][leaving])
    assert len(sent) == 7 and header.nbytes == 88 * whole.ranks
    each_way = 2 * HIDDEN * 2 + 6 * 8  # a token and its result, and 8 bytes for each slot
    assert sum(x.nbytes for x in sent[1:]) == (len(leaving) + arriving) * each_way


def dtensors(device):
    whole, mesh = Whole(device), init_device_mesh(device, (dist.get_world_size(),))

    def sharded(**given):
        own = {name: x for name, x in given.items() if name not in OF_TOKENS}
        placed = {name: DTensor.from_local(x, mesh, [Shard(0)]) for name, x in own.items()}
        return distributed.moe(**given | placed)

    with messages() as sent:
        whole.check(sharded)
    assert not any(x.ndim == 3 for x in sent)  # no weights travel
    for placement in Shard(1), Replicate():
        w_in = distribute_tensor(whole.arrays["w_in"], mesh, [placement])
        with pytest.raises(ValueError, match=r"w_in has the placements .* must be Shard\(0\)"):
            distributed.moe(**whole.share() | {"w_in": w_in})

    w_in = distribute_tensor(whole.arrays["w_in"], mesh, [Shard(0)])
    with pytest.raises(TypeError, match=r"distributed\.moe"):
        cg.moe(**whole.arrays | {"w_in": w_in})


class Experts(torch.nn.Module):
    def __init__(self, arrays, mesh):
        super().__init__()
        for name in "w_in", "w_out":
            placed = distribute_tensor(arrays[name], mesh, [Shard(0)])
            self.register_parameter(name, torch.nn.Parameter(placed))

    def forward(self, x, expert_ids, expert_weights):
        return distributed.moe(x, self.w_in, self.w_out, expert_ids, expert_weights)


def on_two_axes(device):
    """The experts are sharded on one axis. On the other FSDP2 shards them, or they are copies."""
    ranks = dist.get_world_size()
    across = min(ranks, 2)
    mesh = init_device_mesh(device, (ranks // across, across), mesh_dim_names=("data", "experts"))
    whole = Whole(device, biases=False)
    expected, dy = step(cg.moe, whole.arrays, whole.dy), whole.own("y", whole.dy)
    tokens = {name: whole.share()[name] for name in OF_TOKENS}

    def check(got, copies):
        for name, values in got.items():
            if isinstance(values, DTensor):
                torch.testing.assert_close(values.full_tensor() * copies, expected[name])
            else:
                torch.testing.assert_close(values, whole.own(name, expected[name]))

    for is_checkpointed in False, True:
        module = fully_shard(Experts(whole.arrays, mesh["experts"]), mesh=mesh["data"])
        layer = partial(checkpoint, module, use_reentrant=False) if is_checkpointed else module
        got = step(lambda run=layer, **given: run(*map(given.get, OF_TOKENS)), tokens, dy)
        check(got | {name: x.grad for name, x in module.named_parameters()}, mesh["data"].size())

    placements, names = [Replicate(), Shard(0)], ("w_in", "w_out")
    stacks = {name: distribute_tensor(whole.arrays[name], mesh, placements) for name in names}
    check(step(distributed.moe, tokens | stacks, dy), 1)


def repeated_bits(device):
    whole = Whole(device, [300] * dist.get_world_size(), top_k=8, dtype=torch.bfloat16, ids=(-9, 6))
    first, second = (whole.check(tolerance=0.03) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


def memory(device):
    """With 7 of 8 slots on other ranks or padding, the layer keeps rows only for its own."""
    experts = EACH * dist.get_world_size()
    whole = Whole(device, [400] * dist.get_world_size(), 8, torch.bfloat16, (0, 8 * experts))
    kept = {}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    share = whole.share()
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        step(distributed.moe, share, whole.own("y", whole.dy))
    slots = int((whole.arrays["expert_ids"] // EACH == whole.rank).sum())
    assert max(kept.values()) == slots * 2 * INNER * 2  # which is h
