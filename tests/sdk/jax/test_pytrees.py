from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradwire
from gradwire.jax import flatten, remote, unflatten

ADAMW = {"name": "adamw", "preset": "optax", "lr": 0.1}
SGD = {"name": "sgd", "lr": 1}


class Layer(NamedTuple):
    kernel: jax.Array
    bias: jax.Array | None


def network(seed=0):
    normal = np.random.default_rng(seed).normal
    layers = [Layer(normal(size=(300, 300)), normal(size=3)), Layer(normal(size=(2, 3)), None)]
    return jax.tree.map(jnp.asarray, {"layers": layers, "scale": (normal(size=()),)})


gradient = jax.jit(jax.grad(lambda tree: sum(((leaf - 5) ** 2).sum() for leaf in jax.tree.leaves(tree))))


def assert_close(tree, expected, tolerance=1e-5):
    assert jax.tree.structure(tree) == jax.tree.structure(expected)
    for leaf, wanted in zip(jax.tree.leaves(tree), jax.tree.leaves(expected), strict=True):
        assert (type(leaf), leaf.dtype, leaf.shape) == (type(wanted), wanted.dtype, wanted.shape)
        np.testing.assert_allclose(np.asarray(leaf, float), np.asarray(wanted, float), atol=tolerance, rtol=0)


def with_optax(steps, edit=lambda tree: tree):
    tree, rule = network(), optax.adamw(0.1)
    state = rule.init(tree)
    for _ in range(steps):
        updates, state = rule.update(gradient(tree), state, tree)
        tree = edit(optax.apply_updates(tree, updates))
    return tree


def test_a_run_follows_optax_across_a_resume(client, name):
    optimizer, tree = remote(network(), name, optimizer=ADAMW, client=client), network()
    for _ in range(2):
        tree = optimizer.step(gradient(tree))
    with pytest.raises(gradwire.AlreadyExists, match=r'"resume".*"replace"'):
        remote(network(), name, optimizer=ADAMW, client=client)
    with pytest.raises(gradwire.AlreadyExists, match="other settings"):
        remote(network(), name, optimizer=ADAMW | {"lr": 1}, client=client, if_exists="resume")

    optimizer = remote(network(1), name, optimizer=ADAMW, client=client, if_exists="resume")
    tree = optimizer.parameters()
    while optimizer.steps < 5:
        tree = optimizer.step(gradient(tree))
    assert_close(tree, with_optax(5))
    assert list(optimizer.session.parameters()) == list(flatten(tree))
    assert list(flatten(tree)) == ["layers/0/kernel", "layers/0/bias", "layers/1/kernel", "scale/0"]

    optimizer = remote(network(1), name, optimizer=SGD, client=client, if_exists="replace")
    assert_close(optimizer.parameters(), network(1), 0)


def test_edited_leaves_are_stored_before_the_step(client, name):
    def edit(tree):
        return tree | {"scale": (tree["scale"][0] * 0.5,)}

    optimizer, tree = remote(network(), name, optimizer=ADAMW, client=client), network()
    for _ in range(3):
        tree = edit(optimizer.step(gradient(tree), tree))
    assert_close(tree, with_optax(3, edit))


def test_buffers_and_leaves_with_no_gradient_stay(client, name):
    def tree(w, mean):
        fixed = {"frozen": jnp.ones(2), "count": jnp.int32(3)}
        return {"w": jnp.full(2, w, jnp.bfloat16), "batch_stats": {"mean": jnp.full(2, mean)}, **fixed}

    optimizer = remote(tree(4, 1.0), name, optimizer=SGD, client=client)
    gradients = jax.grad(lambda t: t["w"].sum() + t["batch_stats"]["mean"].sum(), allow_int=True)(
        tree(4, 1.0)
    )
    assert_close(optimizer.step(gradients | {"frozen": None}, tree(4, 2.0)), tree(3, 2.0), 0)
    assert_close(optimizer.parameters(), tree(3, 2.0), 0)


def test_a_lone_array_keeps_its_device(client, name):
    array = jax.device_put(jnp.ones(2), jax.devices()[0])
    stepped = remote(array, name, optimizer=SGD, client=client).step(array / 4)
    assert (stepped.tolist(), stepped.committed, stepped.sharding) == ([0.75, 0.75], True, array.sharding)


def test_numpy_leaves_keep_their_precision_and_edits(client, name):
    optimizer = remote([np.ones(1)], name, optimizer=SGD, client=client)
    tree = optimizer.parameters()
    tree[0] += 1
    assert optimizer.step([np.full(1, 2**-40)], tree)[0].tolist() == [2 - 2**-40]


@pytest.mark.parametrize("replaced", [False, True])
def test_a_second_writer_is_noticed(client, name, replaced):
    optimizer = remote({"w": jnp.ones(1)}, name, optimizer=SGD, client=client)
    if replaced:
        remote({"w": jnp.full(1, 5.0)}, name, optimizer=SGD, client=client, if_exists="replace")
    else:
        optimizer.session.set_parameters({"w": np.full(1, 5, np.float32)})
    with pytest.raises(gradwire.Stale, match=r"parameters\(\)"):
        optimizer.step({"w": jnp.ones(1)})
    optimizer.parameters()
    assert optimizer.step({"w": jnp.ones(1)})["w"].tolist() == [4]


def test_trees_that_do_not_fit_are_refused(client, name):
    with pytest.raises(gradwire.Invalid, match="both named 'a/b'"):
        flatten({"a/b": 1.0, "a": {"b": 2.0}})
    with pytest.raises(gradwire.Invalid, match=r"'w', of shape \[2\]"):
        unflatten({"w": jnp.ones(2)}, {"w": np.ones(3)})
    optimizer = remote({"w": jnp.ones(1)}, name, optimizer=SGD, client=client)
    with pytest.raises(gradwire.Invalid, match="gradients must have the structure"):
        optimizer.step({"v": jnp.ones(1)})
    assert optimizer.session.status()["step"] == 0


TREES = st.recursive(
    st.none() | st.builds(np.full, st.sampled_from([(), (2,)]), st.integers(-9, 9), st.sampled_from("fdi")),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.sampled_from("ab0"), inner)
    ),
    max_leaves=6,
)


@given(TREES)
def test_any_tree_survives_flattening(tree):
    reversed_order = dict(reversed(flatten(tree).items()))
    assert_close(unflatten(jax.tree.map(np.zeros_like, tree), reversed_order), tree, 0)


def test_with_several_writers_only_a_real_edit_is_stale(client, name):
    def writer():
        return remote(
            {"w": np.zeros(1)}, name, optimizer=SGD, client=client, if_exists="resume", max_staleness=9
        )

    first, second = writer(), writer()
    tree = second.parameters()
    first.step({"w": [-10.0]})
    tree = second.step({"w": [-1.0]}, tree)
    first.step({"w": [-10.0]})
    tree["w"][0] = 0.5
    with pytest.raises(gradwire.Stale):
        second.step({"w": [-1.0]}, tree)
    assert second.parameters()["w"] == [21]


@pytest.mark.parametrize("wrong", [{"federation": {"quorum": 2}}, {"optimizer": 3}, {"client": "localhost"}])
def test_a_wrong_argument_is_invalid(client, name, wrong):
    with pytest.raises(gradwire.Invalid):
        remote({"w": np.zeros(1)}, name, **{"optimizer": SGD, "client": client, **wrong})
