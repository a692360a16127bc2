"""A mixture-of-experts layer that trains in JAX, on the GPU if there is one."""

import jax

import cublas_grouped as cg

WIDTH, HIDDEN, EXPERTS, TOP = 32, 128, 8, 2
Parameters = dict[str, jax.Array]


def layer(parameters: Parameters, tokens: jax.Array) -> jax.Array:
    weights, choices = jax.lax.top_k(jax.nn.softmax(tokens @ parameters["router"]), TOP)
    return cg.moe(tokens, parameters["up"], parameters["down"], choices, weights, activation="relu")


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
