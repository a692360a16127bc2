"""The kernel for very small products and for matrices times vectors, and the rule that picks it."""

import checker
import numpy as np
import pytest
from checker import BF16, C64, C128, F16, F32, F64
from devices import H100
from harness import Runner, fetch, sample

import cublas_grouped as cg
from cublas_grouped._arguments import lists
from cublas_grouped._arguments.list_options import Settings
from cublas_grouped._backends.portable import small_lists
from cublas_grouped._backends.portable.small_lists import Team

TEAMS = [Team(1, 1, 1), Team(8, 2, 1), Team(32, 32, 1), Team(64, 1, 32), Team(512, 4, 2)]


def team_for(shapes, sum_into=None):
    given = [[np.empty((x[i], x[j])) for x in shapes] for i, j in ((0, 2), (2, 1))]
    (pairs,) = lists.parse([*given, None, None], Settings(sum_into=sum_into)).parts
    return small_lists.team_for(pairs, H100)


def test_the_rule():
    assert team_for([(3, 3, 3)] * 60_000) == Team(4, 1, 1)
    assert team_for([(500, 1, 700), (300, 1, 20)]).k_lanes == 32
    assert team_for([(3, 1, 3)] * 2700, np.arange(2700) // 27).link_lanes > 1
    assert not team_for([(32, 32, 32)] * 100)
    assert team_for([(8, 8, 256)] * 20) and not team_for([(8, 8, 256)] * 2000)
    assert team_for([(8, 1, 500)] * 2000) and not team_for([(500, 1, 500)] * 200)
    assert not team_for([(2, 2, 10**6)]), "which is better split"
    assert not team_for([(2, 2, 2)] * 50_000 + [(1000, 1000, 100)]), "most of a team would idle"


@pytest.mark.gpu("portable")
@pytest.mark.fakeable(exhaustive=True)
@pytest.mark.parametrize("team", TEAMS, ids=lambda team: "-".join(map(str, team)))
@pytest.mark.parametrize(
    ("dtype", "result"),
    [(BF16, None), (F16, F32), (F32, None), (F64, None), (C64, None), (C128, None)],
    ids=str,
)
def test_any_team_takes_any_list(team, dtype, result, monkeypatch, no_plans):
    monkeypatch.setattr(small_lists, "team_for", lambda *_: team)
    runner = Runner("portable")
    rng = runner.rng
    shapes = [(1, 1, 300), (70, 1, 131), (1, 45, 9), *rng.integers(0, 10, (40, 3)).tolist()]
    flips = rng.choice(np.array([False, True, "H"], object), (2, len(shapes)))
    runner.check_list(shapes, dtype, result=result, trans_a=flips[0], trans_b=flips[1])
    alpha, beta = rng.choice([0, 1, -0.5], (2, len(shapes)))
    layouts = {"a": "reversed", "b": "strided", "out": "column", "bias": "strided"}
    runner.check_list(shapes, dtype, result=result, alpha=alpha, beta=beta, **layouts)

    # Chains of 1 to 70 links, each with its own k, alpha and bias.
    targets = rng.permutation(np.repeat(range(4), [1, 5, 33, 70]))
    sides, depths = [(2, 3), (7, 1), (1, 5), (3, 3)], rng.integers(0, 40, len(targets))
    each = [(*sides[j], k) for j, k in zip(targets, depths, strict=True)]
    a = [sample(rng, (m, k), dtype, True) for m, _, k in each]
    b = [sample(rng, (k, n), dtype, True) for _, n, k in each]
    bias, alpha = [sample(rng, n, dtype, True) for _, n, _ in each], rng.integers(-2, 3, len(a))
    lefts, rights, biases = (list(map(runner.put, x)) for x in (a, b, bias))
    got = runner.grouped(
        lefts, rights, bias=biases, alpha=alpha, sum_into=targets, out_dtype=result
    )
    for j, y in enumerate(got):
        terms = (
            checker.reference(a[i], b[i], alpha[i], bias=bias[i])
            for i in (targets == j).nonzero()[0]
        )
        checker.assert_exact(fetch(y), sum(term[0] for term in terms))


@pytest.mark.gpu("portable")
@pytest.mark.fakeable
def test_nan_stays_in_its_pair():
    a, runner = np.ones((3, 3, 5), F32), Runner("auto")
    a[1] = np.nan
    got = fetch(cg.grouped_gemm(runner.put(a), runner.put(a), trans_b=True))
    assert (got[::2] == 5).all() and np.isnan(got[1]).all()
