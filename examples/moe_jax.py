"""A mixture-of-experts layer that trains in JAX, on the GPU if there is one."""

import jax
import jax.numpy as jnp

import cublas_grouped as cg

WIDTH, HIDDEN, EXPERTS, TOP = 32, 128, 8, 2
Parameters = dict[str, jax.Array]


def layer(parameters: Parameters, tokens: jax.Array) -> jax.Array:
    weights, choices = jax.lax.top_k(jax.nn.softmax(tokens @ parameters["router"]), TOP)

    # Sort the (token, expert) pairs by expert. The sizes are traced, so one program serves all.
    order = jnp.argsort(choices.ravel())
    sizes = jnp.bincount(choices.ravel(), length=EXPERTS)
    x = tokens[order // TOP]

    x = jax.nn.relu(cg.ragged_matmul(x, parameters["up"], sizes))
    x = cg.ragged_matmul(x, parameters["down"], sizes)
    return (x[jnp.argsort(order).reshape(choices.shape)] * weights[..., None]).sum(1)


@jax.jit
def train(parameters: Parameters, key: jax.Array) -> tuple[Parameters, jax.Array]:
    tokens = jax.random.normal(key, (512, WIDTH))
    loss, gradients = jax.value_and_grad(lambda p: ((layer(p, tokens) - abs(tokens)) ** 2).mean())(
        parameters
    )
    return jax.tree.map(lambda value, gradient: value - 20 * gradient, parameters, gradients), loss


shapes = {
    "router": (WIDTH, EXPERTS),
    "up": (EXPERTS, WIDTH, HIDDEN),
    "down": (EXPERTS, HIDDEN, WIDTH),
}
parameters = {
    name: jax.random.normal(jax.random.key(1000 + i), shape) / shape[-2] ** 0.5
    for i, (name, shape) in enumerate(shapes.items())
}
for step in range(101):
    parameters, loss = train(parameters, jax.random.key(step))
    if step % 25 == 0:
        print(f"step {step:3}: loss {loss:.4f}")
