"""schemathesis over the whole API: no 500, and no reply that breaks the schema.

For a long run, set FUZZ_EXAMPLES to some hundreds.
"""

import os

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from gradwire import codec
from gradwire_service.api import openapi

schemathesis = pytest.importorskip("schemathesis")

DOCUMENT = openapi.document()
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 8))
CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
)
SESSIONS = [{"optimizer": {"name": "adam"}}, {"federation": {"quorum": 2}}]


@schemathesis.serializer(codec.MEDIA_TYPE)
def _as_it_is(context, value):
    return getattr(value, "data", value) if not isinstance(value, str) else value.encode(errors="replace")


@pytest.fixture(scope="module")
def schema():
    return schemathesis.openapi.from_dict(DOCUMENT)


@pytest.mark.timeout(300 + 10 * EXAMPLES)
@pytest.mark.parametrize(
    ("path", "method"), [(path, m) for path, item in DOCUMENT["paths"].items() for m in item]
)
def test_an_operation(server, client, schema, name, path, method):
    operation = schema[path][method]
    checks = [getattr(schemathesis.checks, check) for check in CHECKS]
    modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

    @settings(max_examples=EXAMPLES, phases=[Phase.generate])
    @given(st.one_of(modes), st.sampled_from([*SESSIONS, None]), st.booleans())
    def call(case, session, with_tensors):
        # Left alone, it would hardly ever name a session that exists, or one of its tensors.
        if session and "{name}" in path:
            client.create(name, parameters={"w": np.zeros(2)}, if_exists="replace", **session)
            case.path_parameters = {**(case.path_parameters or {}), "name": name}
        if with_tensors and isinstance(case.body, dict) and path.endswith(("/step", "/updates")):
            tensors = ("gradients", "parameters", "rows", "deltas", "buffers", "scales")
            case.body = {k: v for k, v in case.body.items() if k not in tensors} | {
                "gradients": {"w": [1, 2]}
            }
        if path.endswith(("{name}", "/parameters", "/secure")) and method == "get":
            case.query = {**(case.query or {}), "wait": 0}
        case.call_and_validate(base_url=server.url, checks=checks)

    call()
