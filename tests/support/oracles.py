"""Judges any bytes: our readers must agree with an independent one, or refuse with a clear error."""

import json
import math

import numpy as np
import safetensors

from gradwire import codec
from gradwire.dtypes import CODES
from gradwire.errors import Error
from gradwire_service.json import reader, writer
from gradwire_service.limits import Limits

FIELDS = ("gradients", "parameters")


def as_body(data):
    return np.frombuffer(data, np.uint8)


def read_json(text):
    return reader.read(as_body(text), FIELDS, Limits())


def check_safetensors(data):
    """What we accept, the official library reads alike; what it reads, we refuse only for a reason."""
    try:
        theirs = dict(safetensors.deserialize(data))
    except safetensors.SafetensorError:
        theirs = None
    try:
        _, ours = codec.decode(as_body(data))
    except Error as error:
        assert error.status in (400, 422) and len(error.detail.encode()) < 3000
        # We also refuse repeated names, exotic dtypes, fields that are not JSON, and shapes past NumPy's.
        reasons = ("twice", "has dtype", "__metadata__.gradwire", "bytes, which is not")
        assert theirs is None or data[8:9] != b"{" or any(reason in error.detail for reason in reasons), error
        return
    if theirs is None:  # it alone refuses -0 for 0, and odd JSON in fields that both of us ignore
        theirs = dict(safetensors.deserialize(_respelt(data)))
    assert {name: (CODES[t.dtype], list(t.shape), t.tobytes()) for name, t in ours.items()} == {
        name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in theirs.items()
    }


def _respelt(data):
    end = 8 + int.from_bytes(data[:8], "little")
    entries = {name: entry for name, entry in json.loads(data[8:end]).items() if name != "__metadata__"}
    known = ("dtype", "shape", "data_offsets")
    header = json.dumps(
        {name: {key: entry[key] for key in known} for name, entry in entries.items()}
    ).encode()
    return len(header).to_bytes(8, "little") + header + data[end:]


def check_json(text):
    expected = _by_the_standard_library(text)
    try:
        document = read_json(text)
    except Error as error:
        assert error.status in (400, 413, 422) and len(error.detail.encode()) < 3000
        assert expected is None or expected[2], error
        return
    assert expected is not None
    fields, tensors, _ = expected
    assert document.fields == fields
    assert list(document.tensors) == list(tensors)
    for name, tensor in tensors.items():
        ours = document.tensors[name]
        if name.partition("/")[2] in document.flat:
            ours, tensor = ours.ravel(), tensor.ravel().astype(ours.dtype)
        assert ours.shape == tensor.shape and ours.tobytes() == tensor.tobytes()
    if all(tensor.ndim <= 32 for tensor in document.tensors.values()):
        json.loads(b"".join(writer.write(codec.pack({"version": 0}, document.tensors), document.flat)))


def _by_the_standard_library(text):
    """Fields, tensors, and whether our own rules for flat tensors or deep nesting apply; or None."""

    def unique(pairs):
        if len(dict(pairs)) != len(pairs):
            raise ValueError
        return dict(pairs)

    def array(value):
        leaves = np.array(value, object)
        if not all(type(leaf) in (int, float) and math.isfinite(leaf) for leaf in leaves.ravel()):
            raise ValueError
        return leaves.astype(float)

    try:
        fields = json.loads(text.decode("utf-8-sig").strip(" \t\r\n") or "{}", object_pairs_hook=unique)
        json.dumps(fields, allow_nan=False, ensure_ascii=False).encode()
        tensors = {}
        special = text.count(b"[") + text.count(b"{") > 32 and b"[" * 8 in text.replace(b" ", b"")
        for field in [name for name in fields.keys() if name in FIELDS]:  # noqa: SIM118 (a list must fail)
            given = fields.pop(field)
            for name, value in ({} if given in (None, []) else given).items():
                special |= isinstance(value, dict)
                tensors[f"@{field}/{name}"] = array(value["data"] if isinstance(value, dict) else value)
    except ValueError, AttributeError, KeyError, OverflowError, RecursionError:
        return None
    return fields, tensors, special
