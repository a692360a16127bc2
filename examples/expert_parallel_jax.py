"""Trains the model of expert_parallel.py in JAX, with its experts spread over all devices.

    JAX_NUM_CPU_DEVICES=2 python examples/expert_parallel_jax.py

Shapes are fixed in JAX, so each device gets every token, and `moe` skips other devices' slots.
"""

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import cublas_grouped as cg

WIDTH, INNER, EXPERTS, TOP_K, LAYERS = 32, 32, 24, 2, 2
TOKENS, STEPS, BALANCE = 256, 100, 0.01
SHAPES = {
    "router": (WIDTH, EXPERTS),
    "shared_in": (WIDTH, INNER),
    "shared_out": (INNER, WIDTH),
    "w_in": (EXPERTS, WIDTH, 2 * INNER),
    "w_out": (EXPERTS, INNER, WIDTH),
}
SHARDING = {name: P("experts") if name.startswith("w_") else P() for name in SHAPES}
MESH = jax.make_mesh((jax.device_count(),), ("experts",), (jax.sharding.AxisType.Auto,))

Parameters = dict[str, jax.Array]


def layer(own: Parameters, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the result, and a loss that is 1 if this device's tokens are routed evenly."""
    normal = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)
    probabilities = jax.nn.softmax(normal @ own["router"])
    weights, ids = jax.lax.top_k(probabilities, TOP_K)

    everyones = jax.lax.all_gather((normal, ids, weights), "experts", tiled=True)
    first = jax.lax.axis_index("experts") * len(own["w_in"])
    part = cg.moe(everyones[0], own["w_in"], own["w_out"], *everyones[1:], first_expert=first)
    routed = jax.lax.psum_scatter(part, "experts", tiled=True)

    shared = jax.nn.silu(normal @ own["shared_in"]) @ own["shared_out"]
    load = jax.nn.one_hot(ids, EXPERTS).mean((0, 1))
    return x + routed + shared, EXPERTS * load @ probabilities.mean(0)


@jax.shard_map(mesh=MESH, in_specs=([SHARDING] * LAYERS, P("experts")), out_specs=P())
def losses(layers: list[Parameters], tokens: jax.Array) -> tuple[jax.Array, ...]:
    """Returns what is minimised, and then its two parts."""
    x, balance = tokens, 0.0
    for own in layers:
        x, own_balance = layer(own, x)
        balance += own_balance / LAYERS
    error, balance = jax.lax.pmean((jnp.square(x - abs(tokens)).mean(), balance), "experts")
    return error + BALANCE * balance, (error, balance)


@jax.jit
def train(layers: list[Parameters], key: jax.Array) -> tuple[list[Parameters], jax.Array]:
    tokens = jax.random.normal(key, (TOKENS * jax.device_count(), WIDTH))
    gradients, parts = jax.grad(losses, has_aux=True)(layers, tokens)
    return jax.tree.map(lambda value, gradient: value - gradient, layers, gradients), parts


def new_layer(key: jax.Array) -> Parameters:
    keys = dict(zip(SHAPES, jax.random.split(key, len(SHAPES)), strict=True))
    return {
        name: jax.device_put(
            jax.random.normal(keys[name], shape) / shape[-2] ** 0.5,
            NamedSharding(MESH, SHARDING[name]),
        )
        for name, shape in SHAPES.items()
    }


layers = [new_layer(jax.random.key(1000 + i)) for i in range(LAYERS)]
for step in range(STEPS + 1):
    layers, (error, balance) = train(layers, jax.random.key(step))
    if step % 25 == 0:
        print(f"step {step:3}: loss {error:.4f} balance {balance:.2f}")
