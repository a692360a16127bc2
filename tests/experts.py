"""A layer of experts by its definition, token by token and in float64, and inputs for one."""

import math

import numpy as np
from checker import wide

import cublas_grouped as cg

FUNCTIONS = {
    "silu": lambda g, alpha: g / (1 + np.exp(-alpha * g)),
    "gelu": lambda g, _: g * (1 + np.array([math.erf(x / math.sqrt(2)) for x in g])) / 2,
    "gelu_tanh": lambda g, _: g * (1 + np.tanh((2 / math.pi) ** 0.5 * (g + 0.044715 * g**3))) / 2,
    "relu": lambda g, _: np.maximum(g, 0),
    "relu2": lambda g, _: np.maximum(g, 0) ** 2,
    "identity": lambda g, _: g,
}
ACTIVATIONS = {
    **{name: cg.Activation(name, gated=False) for name in FUNCTIONS},
    **{f"gated-{name}": cg.Activation(name) for name in FUNCTIONS},
    "steep": cg.Activation(gated=False, alpha=1.702),
    "gpt-oss": cg.Activation(interleaved=True, alpha=1.702, limit=0.7, shift=1.0),
    "limit": cg.Activation("gelu", limit=0.7),
    "limit-after": cg.Activation(limit=0.7, limit_after=True),
}
SWIGLU = cg.Activation()
FLOATS = "x", "w_in", "w_out", "expert_weights", "bias_in", "bias_out"


def activated(h, activation):
    def f(g):
        return FUNCTIONS[activation.function](g, activation.alpha)

    if not activation.gated:
        return f(h)
    gate, up = h.reshape(-1, 2).T if activation.interleaved else h.reshape(2, -1)
    limit = activation.limit or np.inf
    gate = np.minimum(f(gate), limit) if activation.limit_after else f(np.minimum(gate, limit))
    return gate * (np.clip(up, -limit, limit) + activation.shift)


def reference(
    x, w_in, w_out, expert_ids, expert_weights, activation=SWIGLU, bias_in=None, bias_out=None
):
    x, w_in, w_out, expert_weights = map(wide, (x, w_in, w_out, expert_weights))
    y = np.zeros(x.shape)
    for *token, slot in np.ndindex(expert_ids.shape):
        token = tuple(token)
        if 0 <= (e := expert_ids[token][slot]) < len(w_in):
            h = x[token] @ w_in[e] + (0 if bias_in is None else wide(bias_in[e]))
            row = activated(h, activation) @ w_out[e]
            y[token] += expert_weights[token][slot] * (
                row + (0 if bias_out is None else wide(bias_out[e]))
            )
    return y


def inputs(dtype="float32", tokens=(11,), hidden=16, inner=8, top_k=3, gated=True, biases=True):
    """Of five experts, of which one is never named. Some ids are outside, and some repeat."""
    rng, columns = np.random.default_rng(0), inner * (1 + gated)
    shapes = (*tokens, hidden), (5, hidden, columns), (5, inner, hidden), (*tokens, top_k)
    shapes += ((5, columns), (5, hidden)) * biases
    arrays = {name: rng.normal(size=shape) for name, shape in zip(FLOATS, shapes, strict=False)}
    arrays["w_in"] /= math.sqrt(hidden or 1)
    arrays["w_out"] /= math.sqrt(inner or 1)
    ids = rng.choice([-1, 0, 1, 3, 4, 5], (*tokens, top_k), p=[0.1, 0.2, 0.2, 0.2, 0.2, 0.1])
    return {name: x.astype(dtype) for name, x in arrays.items()} | {"expert_ids": ids}


def error(got, exact):
    assert got.shape == exact.shape
    return np.linalg.norm(wide(got) - exact) / (np.linalg.norm(exact) or 1)


def slope(arrays, name, direction, dy, **options):
    """Of `dy · reference` as one array moves, by central differences."""

    def loss(step):
        moved = {name: wide(arrays[name]) + step * direction}
        return (reference(**arrays | moved, **options) * dy).sum()

    return (loss(1e-6) - loss(-1e-6)) / 2e-6


def exact_gradients(arrays, dy, activation=SWIGLU):
    """Returns the gradient of `dy · reference` by each float array, slot by slot and in float64.

    The activation's slopes come from central differences, and so share no code with the package.
    """
    ids = arrays["expert_ids"]
    values = {name: wide(arrays[name]) for name in FLOATS if name in arrays}
    gradients = {name: np.zeros(x.shape) for name, x in values.items()}
    x, w_in, w_out, weights = (values[name] for name in FLOATS[:4])
    for *token, slot in np.ndindex(ids.shape):
        token = tuple(token)
        if not 0 <= (e := ids[token][slot]) < len(w_in):
            continue
        h = x[token] @ w_in[e] + (values["bias_in"][e] if "bias_in" in values else 0)
        a, weighted = activated(h, activation), weights[token][slot] * dy[token]
        dh = _through_activation(h, w_out[e] @ weighted, activation)
        row = a @ w_out[e] + (values["bias_out"][e] if "bias_out" in values else 0)
        gradients["x"][token] += w_in[e] @ dh
        gradients["expert_weights"][token][slot] = row @ dy[token]
        gradients["w_in"][e] += np.outer(x[token], dh)
        gradients["w_out"][e] += np.outer(a, weighted)
        for name, term in ("bias_in", dh), ("bias_out", weighted):
            if name in gradients:
                gradients[name][e] += term
    return gradients


def _through_activation(h, da, activation, step=1e-6):
    """Returns the gradient of one row of h. Each activated column has its own gate and its up."""
    columns, dh = np.arange(len(h)), np.zeros(len(h))
    is_gate = columns % 2 == 0 if activation.interleaved else columns < len(da)
    for part in [is_gate, ~is_gate][: 1 + activation.gated]:
        high, low = (activated(h + sign * step * part, activation) for sign in (1, -1))
        dh[part] = da * (high - low) / (2 * step)
    return dh
