"""The API reference, in Chromium."""

import pytest
from playwright.sync_api import expect

from gradwire_service.api import openapi

OPERATIONS = {
    operation["operationId"]: (method, path, operation)
    for path, item in openapi.document()["paths"].items()
    for method, operation in item.items()
}


@pytest.fixture(autouse=True)
def no_example_sessions(client):
    """The schema's fuzzer sends the same examples to the shared server, and leaves their sessions."""
    for listed in client.sessions(search="api-example"):
        client.session(listed["name"]).delete()


def send_example(http, method, path, operation):
    """What Swagger UI sends, or None if the user must choose a file first."""
    filled = {"path": {}, "query": {}, "header": {}}
    for parameter in operation["parameters"]:
        value = parameter.get("example", parameter["schema"].get("default", ""))
        if value != "":
            filled[parameter["in"]][parameter["name"]] = value
    body = None
    if "requestBody" in operation:
        content = operation["requestBody"]["content"]
        if "application/json" not in content:
            return None
        assert "example" in content["application/json"], "give it one in api/examples.py"
        body = content["application/json"]["example"]
    return http.request(method, path.format(**filled["path"]), params=filled["query"], json=body)


def test_the_examples_work_from_top_to_bottom(page, server, http, client):
    page.goto(f"{server.url}/docs/")
    blocks = page.locator(".opblock")
    expect(blocks).to_have_count(len(OPERATIONS))
    for block in blocks.evaluate_all("(blocks) => blocks.map(({ id }) => id)"):
        method, path, operation = OPERATIONS[block.removeprefix("operations-default-")]
        if "/secure" not in path:  # A fixed text cannot be a message of that protocol.
            reply = send_example(http, method, path, operation)
            assert reply is None or reply.is_success, (block, reply.text)
    client.session("api-example-fork").delete()


def test_the_page_sends_the_examples_and_they_harm_no_setting(page, server, http, client):
    schedule = {"name": "exponential", "rate": 0.5, "every": 100}
    assert send_example(http, *OPERATIONS["create_session"]).is_success
    session = client.session("api-example")
    session.configure(schedule=schedule, clip={"value": 1})
    before = session.status()["settings"]
    page.goto(f"{server.url}/docs")
    for name in ("configure_session", "step", "contribute"):
        block = page.locator(f"#operations-default-{name}")
        block.locator(".opblock-summary-control").click()
        expect(block.locator("textarea")).not_to_be_empty()
        block.get_by_role("button", name="Execute").click()
        expect(block.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")
    status = session.status()
    assert status["settings"] == before | {"lr_scale": 0.5}
    assert (status["step"], status["round"]["received"]) == (1, 1)
    session.delete()
