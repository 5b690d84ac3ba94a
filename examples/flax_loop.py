"""Fits a small network with Flax and optax. Kill it at any moment, and run it again."""

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState

import gradwire.optax

STEPS = 100
model = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(1)])


@jax.jit
def train_step(state, key):
    key, batch = jax.random.split(key)
    x = jax.random.normal(batch, (32, 4))
    gradients = jax.grad(lambda params: optax.l2_loss(model.apply(params, x)[:, 0], x.sum(1)).mean())(
        state.params
    )
    return state.apply_gradients(grads=gradients), key


first = model.init(jax.random.key(0), jax.numpy.ones((1, 4)))
rule = {"name": "adamw", "learning_rate": optax.cosine_decay_schedule(0.01, STEPS)}
tx = gradwire.optax.remote(first, "flax-example", optimizer=rule, if_exists="resume")
params, key = tx.track(jax.random.key(1))
state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
for _ in range(tx.iterations, STEPS):
    state, key = train_step(state, key)
    tx.mark(key)
print("sum of the weights:", sum(leaf.sum() for leaf in jax.tree.leaves(state.params)))
