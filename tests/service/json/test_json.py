"""The JSON reader and writer against the standard library."""

import json
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from gradwire import codec
from gradwire.errors import Invalid, Unreadable
from gradwire_service.json import tensors as json_tensors
from gradwire_service.json import writer
from tests.support.oracles import check_json, read_json

finite = st.floats(allow_nan=False, allow_infinity=False)
shapes = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
texts = st.text('ab"\\[]{},: é\n😀', max_size=5)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | finite | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
tensors = st.dictionaries(texts, arrays(float, shapes, elements=finite).map(np.ndarray.tolist), max_size=3)
styles = st.sampled_from(
    [{}, {"indent": "\t"}, {"separators": (",", ":")}, {"separators": (" ,\r\n", " : ")}]
)


@st.composite
def bodies(draw, tensors=tensors):
    members = [*draw(st.dictionaries(texts, values, max_size=2)).items(), ("gradients", draw(tensors))]
    return json.dumps(
        dict(draw(st.permutations(members))), ensure_ascii=draw(st.booleans()), **draw(styles)
    ).encode()


def check(text, first_piece):
    with patch.object(json_tensors, "FIRST_PIECE_BYTES", first_piece):
        check_json(text)


@settings(max_examples=300)
@given(bodies(), st.integers(1, 60))
def test_valid_bodies_wherever_the_pieces_are_cut(text, first_piece):
    assert len(read_json(text).tensors) == len(json.loads(text)["gradients"])
    check(text, first_piece)


@settings(max_examples=300)
@given(bodies(st.dictionaries(texts, values, min_size=1, max_size=2)), st.integers(1, 60))
def test_any_value_in_place_of_a_tensor(text, first_piece):
    check(text, first_piece)


def test_every_change_of_one_byte():
    text = b'{"gradients":{"w":[[1,-2.5], [3e1,4]] ,"e":[[],[]],"s":7},"m":{"a":[1,"]"]}}'
    for at in range(len(text)):
        for new in (b"", *(bytes([byte]) for byte in b'[]{},:" 0e\\\xff')):
            for changed in (text[:at] + new + text[at + 1 :], text[:at] + new + text[at:]):
                check(changed, 2 + at % 7)
        check(text[:at], 1024)


@pytest.mark.parametrize("shape", [(60_000,), (60_000, 1), (1, 60_000), (3, 20_000), (30, 40, 50)])
@pytest.mark.parametrize("flat", [False, True])
def test_tensors_of_many_pieces_go_there_and_back(shape, flat):
    w = np.random.default_rng(0).normal(size=shape)
    given = {"shape": list(shape), "data": w.ravel().tolist()} if flat else w.tolist()
    document = read_json(json.dumps({"parameters": {"w": given}}).encode())
    np.testing.assert_array_equal(document.tensors["@parameters/w"], w, strict=True)
    printed = b"".join(writer.write(codec.pack({"version": 1}, document.tensors), document.flat))
    assert json.loads(printed) == {"version": 1, "parameters": {"w": given}}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_printed_numbers_read_back_to_the_same_bits(dtype):
    w = np.random.default_rng(0).integers(0, 256, 80_000, np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        w = w[np.isfinite(w)]
    printed = json.loads(b"".join(writer.write(codec.pack({"version": 1}, {"w": w}), ())))
    assert np.array(printed["parameters"]["w"]).astype(dtype).tobytes() == w.tobytes()


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ('{"dtype": "float32", "dtype": "float16"}', "dtype"),
        ('{"gradients": {"a": 1}, "gradients": {"b": 1}}', "gradients"),
        ('{"gradients": {"w": 1, "\\u0077": 2}}', "w"),
        ('{"gradients": {"w": {"shape": [1], "data": [1], "data": [2]}}}', "data"),
        ('{"groups": [{"optimizer": {"lr": 1, "lr": 2}}]}', "lr"),
    ],
)
def test_a_name_given_twice(text, name):
    with pytest.raises(Unreadable, match=f"names '{name}' twice"):
        read_json(text.encode())


@pytest.mark.parametrize(
    "tensor", ["[1[,2]]", "[[1,]2]", "[1 2]", "[1,,2]", "[1,]", "[1]]", "[1],[2]", "01", ""]
)
def test_brackets_and_commas_that_only_look_right(tensor):
    for first_piece in range(1, 9):
        with (
            patch.object(json_tensors, "FIRST_PIECE_BYTES", first_piece),
            pytest.raises((Unreadable, Invalid)),
        ):
            read_json(b'{"gradients": {"w": %s}}' % tensor.encode())
