"""Shares, masks and fixed point."""

import itertools
import os

import numpy as np
import pytest
import scipy.stats
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st

from gradwire import errors
from gradwire.secure import shamir, vectors
from tests.support.machine import Machine
from tests.support.secure import OnMachine, Sites


def test_the_modulus_is_prime():
    assert pytest.importorskip("sympy").isprime(shamir.PRIME)


@given(st.binary(min_size=32, max_size=32), st.integers(3, 6))
def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not(secret, threshold):
    shares = dict(enumerate(shamir.split(secret, 6, threshold), 1))
    for count, is_enough in ((threshold, True), (threshold - 1, False)):
        for chosen in itertools.combinations(shares, count):
            assert (shamir.combine({x: shares[x] for x in chosen}) == secret) == is_enough


def test_a_mask_is_one_unbroken_keystream():
    key = os.urandom(32)
    vector = np.zeros(40_001, np.uint64)
    vectors.add_masks(vector, [(key, 1)])
    counters = b"".join(block.to_bytes(16) for block in range(20_001))
    assert vector.tobytes() == Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)[:-8]


def test_masked_vectors_are_uniform_and_unrelated_even_if_the_updates_are_zero():
    machine = Machine({"w": np.zeros(50_000)}, federation={"quorum": 3, "secure": True})
    masked = []
    for _ in range(2):
        sites = Sites(OnMachine(machine), dict.fromkeys("abc", ({}, 1)))
        sites.run("keys", "shares")
        masked += [sites.message("update", client)[1]["masked"]["vector"] for client in "abc"]
        machine.write("round", {"action": "abandon"})
    # These bounds are so wide that right masks miss them once in 10^8 runs.
    for vector in [*masked, sum(masked[:3])]:
        for column in vector.view(np.uint8).reshape(-1, 8).T:
            assert scipy.stats.chisquare(np.bincount(column, minlength=256)).pvalue > 1e-10
    assert abs(np.corrcoef(np.array(masked, float)) - np.eye(6)).max() < 0.03


@pytest.mark.parametrize(
    ("delta", "weight", "message"),
    [
        (2.0**28, 1, "must stay below"),
        (-2000, 2e5, "must stay below"),
        (np.nan, 1, "NaN"),
        (np.inf, 1, "NaN"),
        (0, 1e9, "weight"),
        (1, 1e-9, "weight"),
        (1, np.nan, "weight"),
    ],
)
def test_a_value_out_of_range_is_an_error_at_the_site(delta, weight, message):
    with pytest.raises(errors.Invalid, match=message):
        vectors.encode({"w": [2]}, {"w": np.array([0, delta])}, weight, 4)


def test_the_largest_values_do_not_wrap_around():
    edge = np.nextafter(2.0**28, 0)
    vector = vectors.encode({"w": [2]}, {"w": np.array([edge, -edge])}, 1, 4)
    assert ((vector * np.uint64(4)).view(np.int64)[:2] / 2**33).tolist() == [4 * edge, -4 * edge]
