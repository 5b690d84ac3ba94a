import json

from tests.support.paths import ROOT

PUBLISHED = ROOT / "openapi" / "openapi.json"


def test_the_published_document_is_current(http):
    assert json.loads(PUBLISHED.read_text()) == http.get("/openapi.json").json(), "run `make openapi`"


def test_a_step_is_described_in_both_formats():
    step = json.loads(PUBLISHED.read_text())["paths"]["/v1/sessions/{name}/step"]["post"]
    formats = {"application/json", "application/vnd.safetensors"}
    assert step["requestBody"]["content"].keys() == step["responses"]["200"]["content"].keys() == formats
