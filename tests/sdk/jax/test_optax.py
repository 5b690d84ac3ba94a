"""A Flax loop keeps its `update` and `apply_updates`; and marks, for it and for the plain JAX adapter."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import gradwire
import gradwire.jax
import gradwire.optax

SCHEDULE = optax.cosine_decay_schedule(0.3, 12)
MODEL = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(1)])
FIRST = MODEL.init(jax.random.key(0), jnp.ones((1, 3)))


def loss_of(params, key):
    x = jax.random.normal(key, (16, 3))
    return jnp.mean((MODEL.apply(params, x) - x.sum(1, keepdims=True)) ** 2)


@jax.jit
def train_step(state, key):
    key, batch = jax.random.split(key)
    return state.apply_gradients(grads=jax.grad(loss_of)(state.params, batch)), key


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def remote(client, name, first=FIRST, **rule):
    rule = {"name": "adamw", "learning_rate": SCHEDULE, "b1": 0.8, "weight_decay": 0.1} | rule
    return gradwire.optax.remote(first, name, optimizer=rule, client=client, if_exists="resume")


def test_a_flax_loop_gives_optax_own_numbers(client, name):
    ends = []
    ours = remote(client, name, learning_rate=optax.cosine_decay_schedule(0.01, 12))
    assert isinstance(ours, optax.GradientTransformation)
    for tx in (optax.adamw(optax.cosine_decay_schedule(0.01, 12), b1=0.8, weight_decay=0.1), ours):
        chained = optax.chain(optax.clip_by_global_norm(1.0), tx)
        state, key = TrainState.create(apply_fn=None, params=FIRST, tx=chained), jax.random.key(1)
        for _ in range(12):
            state, key = train_step(state, key)
        ends.append(flat(state.params))
    np.testing.assert_allclose(*ends, atol=1e-4)
    assert ours.steps == ours.session.status()["version"] == 12


def test_an_interrupted_flax_loop_ends_with_the_same_bits(client, name):
    def script(run, dies=None):
        tx = remote(client, run)
        params, key = tx.track(jax.random.key(1))
        state = TrainState.create(apply_fn=None, params=params, tx=tx)
        for step in range(tx.iterations, 12):
            state, key = train_step(state, key)
            if step == dies:
                return jax.block_until_ready(state)
            tx.mark(key)
        return flat(state.params)

    script(name, 3)
    script(name, 8)
    np.testing.assert_array_equal(script(name), script(f"{name}-unbroken"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_without_marks_a_loop_resumes_from_its_last_step_and_logs_its_loss(client, name, dtype):
    first = {"w": jnp.zeros(2, dtype)}

    def climb(params, tx):
        updates, _ = tx.update({"w": -jnp.ones(2, dtype)}, tx.init(params), params, value=0.5)
        return optax.apply_updates(params, updates)

    def make():
        rule = {"name": "sgd", "learning_rate": 1, "momentum": 0.5}
        return gradwire.optax.remote(first, name, optimizer=rule, client=client, if_exists="resume")

    climb(first, make())
    tx = make()
    with pytest.raises(gradwire.Conflict, match="must start from"):
        climb(first, tx)
    params = climb(tx.parameters(), tx)
    assert (params["w"].tolist(), params["w"].dtype) == ([2.5, 2.5], dtype)
    assert [record["metrics"] for record in tx.session.history(after=0)] == [{"loss": 0.5}] * 2


def test_the_jax_adapter_goes_back_to_its_mark(client, name):
    def script(dies=None):
        optimizer = gradwire.jax.remote(
            {"w": jnp.zeros(1)}, name, optimizer={"name": "sgd", "lr": 1}, client=client, if_exists="resume"
        )
        params, state = optimizer.track({"seen": 0, "stats": jnp.zeros(2)})
        for step in range(optimizer.iterations, 4):
            params = optimizer.step({"w": -jnp.ones(1) * step})
            state = {"seen": state["seen"] + 1, "stats": state["stats"] + params["w"]}
            if step == dies:
                return None
            optimizer.mark(state)
        return params["w"].tolist(), state["seen"], state["stats"].tolist()

    script(dies=2)
    assert script() == ([6], 4, [10, 10])
    other = gradwire.jax.remote(
        {"w": jnp.zeros(1)}, name, optimizer={"name": "sgd", "lr": 1}, client=client, if_exists="resume"
    )
    with pytest.raises(gradwire.Conflict, match="'stats'"):
        other.track({"seen": 0})
