"""`distributed.moe` on gloo ranks on the loopback, and on NCCL with the one GPU that is sure."""

import pytest
from processes import on_ranks, run

pytest.importorskip("torch", "2.11")

SCRIPT = "import sys, distributed.on_each_rank as checks; checks.main(*sys.argv[1:])"
ANY_GROUP = "any_routing", "bytes_sent", "dtensors", "repeated_bits", "memory"


@pytest.mark.parametrize(
    ("ranks", "checks"),
    [
        (2, (*ANY_GROUP, "bad_arguments", "options")),
        (3, (*ANY_GROUP, "bad_arguments", "options", "checkpointed")),
        (4, (*ANY_GROUP, "bad_arguments", "on_two_axes")),
        (2, ("checkpointed", "compiled")),
        (3, ("compiled",)),
        pytest.param(2, ("compiled_by_inductor",), marks=pytest.mark.exhaustive),
    ],
    ids=lambda value: value[-1] if isinstance(value, tuple) else None,
)
@pytest.mark.slow
def test_ranks_give_what_one_process_does(ranks, checks, tmp_path):
    on_ranks(ranks, "-c", SCRIPT, "cpu", str(tmp_path / "store"), *checks)


@pytest.mark.gpu("portable")
@pytest.mark.parametrize(
    "checks", [ANY_GROUP, ("options", "checkpointed", "on_two_axes"), ("compiled_by_inductor",)]
)
def test_one_rank_on_nccl(checks, tmp_path):
    group = {"RANK": "0", "WORLD_SIZE": "1", "NCCL_SOCKET_IFNAME": "lo"}
    run("-c", SCRIPT, "cuda", str(tmp_path / "store"), *checks, **group)
