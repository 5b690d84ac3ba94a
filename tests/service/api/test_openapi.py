import json

import pytest

from gradwire_service.api import schemas
from tests.support.paths import ROOT

PUBLISHED = ROOT / "openapi" / "openapi.json"


def test_the_published_document_is_current(http):
    assert json.loads(PUBLISHED.read_text()) == http.get("/openapi.json").json(), "run `make openapi`"


def test_a_step_is_described_in_both_formats():
    step = json.loads(PUBLISHED.read_text())["paths"]["/v1/sessions/{name}/step"]["post"]
    formats = {"application/json", "application/vnd.safetensors"}
    assert step["requestBody"]["content"].keys() == step["responses"]["200"]["content"].keys() == formats


def test_a_masked_update_is_described_as_binary_only():
    update = json.loads(PUBLISHED.read_text())["paths"]["/v1/sessions/{name}/secure/update"]["post"]
    assert list(update["requestBody"]["content"]) == ["application/vnd.safetensors"]


@pytest.mark.parametrize("viewer", [{}, {"client": "a"}], ids=["owner", "site"])
@pytest.mark.parametrize(
    "federation",
    [
        {"mode": "buffered"},
        {"secure": True},
        {"privacy": {"clip_norm": 1, "noise_multiplier": 0}},
        {
            "privacy": {"clip_norm": 1, "noise_multiplier": 1},
            "sample": {"rate": 1},
            "cohort": ["a"],
            "deadline_s": 3600,
        },
    ],
    ids=["buffered", "secure", "unnoised", "secret"],
)
def test_a_federated_status_is_as_described(client, http, name, federation, viewer):
    session = client.create(name, parameters={"w": [0]}, federation=federation)
    session.abandon_round()
    if "secure" not in federation:
        session.submit(deltas={"w": [1]}, client="a", base_version=0)
    reply = http.get(f"/v1/sessions/{name}", params=viewer)
    status = schemas.Status.model_validate_json(reply.content, strict=True, extra="forbid")
    assert status.round.last_abandoned.round == 1
    assert (status.privacy is not None) == ("privacy" in federation)
