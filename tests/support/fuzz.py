"""Coverage-guided fuzzing of both readers. It needs `pip install atheris`.

python -m tests.support.fuzz safetensors|json CORPUS_FOLDER -max_total_time=600
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=["gradwire.codec", "gradwire_service.json.reader", "gradwire_service.json.tensors"]
):
    from gradwire_service.json import tensors
    from tests.support import oracles

SEEDS = {
    "safetensors": [
        b'{"__metadata__":{"gradwire":"{\\"a\\":{\\"b\\":1}}"},'
        b'"w":{"dtype":"F32","shape":[2,1],'
        b'"data_offsets":[0,8]}}'
        b"\xff12345678",
        b'{"a":{"dtype":"U8","shape":[],"data_offsets":[0,1]},'
        b'"b":{"dtype":"BF16","shape":[0],"data_offsets":[1,1]}}\xff1',
    ],
    "json": [
        b'{"gradients": {"w": [[1, 2.5e-3], [-3, 4]], "b": 1}, '
        b'"metrics": {"loss": 0.5, "a": [null, "\\u00e9"]}}',
        b'{"parameters": {"w": {"shape": [2, 1], "data": [1, 0], "dtype": "int8"}, '
        b'"e": [[], []]}, "x": true}',
    ],
}


def safetensors(data):
    """The header's length is filled in where a mark ends it, or few mutations would get past that."""
    header, mark, rest = data.partition(b"\xff")
    oracles.check_safetensors(len(header).to_bytes(8, "little") + header + rest if mark else data)


def json(data):
    # Small first pieces, so that short inputs are cut at every kind of place.
    tensors.FIRST_PIECE_BYTES = 2 + len(data) % 32
    oracles.check_json(data)


if __name__ == "__main__":
    target = sys.argv.pop(1)
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(SEEDS[target]):
        (corpus / f"seed-{index}").write_bytes(seed)
    atheris.Setup(sys.argv, {"safetensors": safetensors, "json": json}[target])
    atheris.Fuzz()
