import jax.numpy as jnp

import gradwire.jax


def test_the_averaged_tree_is_read_and_training_goes_on_from_the_last_step(client, name):
    tree = {"w": jnp.array([10.0]), "count": jnp.array(3)}
    optimizer = gradwire.jax.remote(tree, name, optimizer={"name": "sgd", "lr": 1}, ema=0.75, client=client)
    for gradient in (2.0, 4.0):
        tree = optimizer.step({"w": jnp.array([gradient]), "count": None})
    assert optimizer.averaged() == {"w": 0.75 * 8 + 0.25 * 4, "count": 3}
    assert optimizer.step({"w": jnp.ones(1), "count": None}, tree)["w"] == 3
