"""Our codec against the official library."""

import json

import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from safetensors.numpy import save

from gradwire import codec
from gradwire.dtypes import BY_CODE
from gradwire.errors import Invalid, Unreadable
from tests.support.oracles import as_body, check_safetensors

names = st.text(max_size=8).filter(lambda name: name != "__metadata__")
fields = st.dictionaries(
    st.text(max_size=4), st.none() | st.integers(-9, 9) | st.text(max_size=4), max_size=3
)


@st.composite
def tensors(draw):
    """A dtype's code, and any bits of that dtype, NaN's included."""
    code = draw(st.sampled_from(sorted(BY_CODE.keys() - {"F4"})))  # Its shape is not its header's.
    shape = draw(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3))
    raw = np.random.default_rng(draw(st.integers(0, 99))).integers(
        0, 2 if code == "BOOL" else 256, 8 * 81, np.uint8
    )
    return code, np.ndarray(shape, BY_CODE[code], raw)


models = st.dictionaries(names, tensors(), max_size=5)
LAYOUTS = [
    lambda t: t,
    lambda t: t.copy(order="F"),
    lambda t: np.repeat(t[..., None], 2, -1)[..., 0],
    lambda t: t.byteswap().view(t.dtype.newbyteorder(">")) if t.dtype.kind in "fiu" else t,
]


@given(fields, models, st.sampled_from(LAYOUTS))
def test_the_official_library_reads_what_we_write(fields, model, layout):
    written = b"".join(codec.encode(fields, {name: layout(t) for name, (_, t) in model.items()}))
    assert {
        name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in safetensors.deserialize(written)
    } == {name: (code, list(t.shape), t.tobytes()) for name, (code, t) in model.items()}
    body = codec.pack(fields, {name: t for name, (_, t) in model.items()})
    assert body.tobytes() == written
    read_fields, read = codec.decode(body)
    assert (read_fields, list(read)) == (fields, list(model))
    assert all(t.flags.aligned for t in read.values())


@given(fields, models)
def test_we_read_what_the_official_library_writes(fields, model):
    written = save({name: t for name, (_, t) in model.items()}, {"gradwire": json.dumps(fields), "a:": "b:"})
    read_fields, read = codec.decode(as_body(written))
    assert read_fields == fields
    assert {name: (t.dtype, t.shape, t.tobytes()) for name, t in read.items()} == {
        name: (t.dtype, t.shape, t.tobytes()) for name, (_, t) in model.items()
    }


@given(models, st.data())
def test_a_damaged_file_is_read_as_the_official_library_reads_it(model, data):
    written = bytearray(save({name: t for name, (_, t) in model.items()}))
    header = 8 + int.from_bytes(written[:8], "little")
    for _ in range(data.draw(st.integers(1, 2))):
        written[data.draw(st.integers(0, header - 1))] = data.draw(st.sampled_from(b'0189-,"[]{} \0\xff'))
    check_safetensors(bytes(written))


def test_a_file_cut_anywhere_is_refused():
    whole = save({"a": np.ones(3), "b": np.ones(2, np.int8)})
    for end in range(len(whole)):
        with pytest.raises(Unreadable, match="cut short" if end > 8 else "not safetensors"):
            codec.decode(as_body(whole[:end]))


def file(header, size=4):
    return as_body(len(header.encode()).to_bytes(8, "little") + header.encode() + bytes(size))


W = '"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}'


@pytest.mark.parametrize(
    ("header", "words"),
    [
        (f"{W},{W}", "'w' twice"),
        (f'"\\u0077":0,{W}', "'w' twice"),
        (W.replace("ts", "t\\u0073") + f",{W}", "'w' twice"),
        (W.replace('"shape"', '"dtype":"I32","shape"'), "'dtype' twice"),
        (f'"__metadata__":{{}},"__metadata__":{{}},{W}', "'__metadata__' twice"),
        (f'"__metadata__":{{"gradwire":"{{}}","gradwire":"{{}}"}},{W}', "'gradwire' twice"),
        ('"__metadata__":{"gradwire":"[]"},' + W, "__metadata__.gradwire"),
        (r'"__metadata__":{"gradwire":"{\"o\":{\"lr\":1,\"lr\":2}}"},' + W, "'lr' twice"),
        (W + "," + W.replace('"w"', '"v"'), "overlap"),
        (W.replace("[1]", "[2]"), "not F32 of shape"),
        (W.replace("[1]", f"[{2**62 + 1},4]"), "not F32 of shape"),
        (W.replace("[1]", "[-1]"), "cannot read 'w'"),
        (W.replace("[0,4]", "[4,0]"), "not F32 of shape"),
        (W.replace("[1]", "[0]").replace("[0,4]", "[0,0]"), "4 bytes after"),
        (W.replace("F32", "F6_E2M3"), "use one of"),
        ('"x":' + "[" * 10**5, "cannot read"),
    ],
    ids=lambda text: text[:60],
)
def test_a_bad_header_is_named(header, words):
    with pytest.raises((Unreadable, Invalid), match=words):
        codec.decode(file(f"{{{header}}}"))


def test_a_negative_zero_offset_is_zero():
    assert codec.decode(file(f"{{{W.replace('[0,', '[-0,')}}}"))[1]["w"].tolist() == [0.0]


def test_a_table_that_was_read_before_lends_nothing_to_another_body():
    first, second = (codec.pack({"n": n}, {"w": np.full(3, float(n))}) for n in (1, 22))
    for n, body in ((1, first), (22, second), (1, first)):
        fields, tensors = codec.decode(body)
        assert (fields, tensors["w"].tolist()) == ({"n": n}, [n] * 3)
    with pytest.raises(Unreadable, match="cut short: tensor 'w'"):
        codec.decode(second[:-1])
    with pytest.raises(Unreadable, match="1 bytes after"):
        codec.decode(np.append(second, np.uint8(0)))


@pytest.mark.parametrize("rest", ['},"__metadata__":{}}', ',"gradwire":"{}"}}'])
def test_fields_given_twice_are_refused(rest):
    header = ('{"__metadata__":{"gradwire":"{}"' + rest).encode()
    with pytest.raises(Unreadable, match="twice"):
        codec.decode(np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8))
