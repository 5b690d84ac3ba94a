"""With no key, a page in the user's browser must not be able to drive the server."""

import pytest

from tests.support.processes import Server

SGD = '{"optimizer": {"name": "sgd"}}'


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://localhost:1"},
        {"Host": "rebound.example"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "127.0.0.1.rebound.example"},
        {"Host": "localhost.rebound.example:8750"},
        {"Host": "0.0.0.0:8750"},
        {"Host": "[broken"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"},
    ],
)
def test_a_foreign_page_is_refused(http, name, headers):
    refused = http.put(f"/v1/sessions/{name}", content=SGD, headers=headers)
    assert (refused.status_code, refused.json()["code"]) == (403, "forbidden")
    assert "Access-Control-Allow-Origin" not in refused.headers
    assert http.post(f"/v1/sessions/{name}/step", content="{}", headers=headers).status_code == 403
    assert http.get("/v1/sessions", headers=headers).status_code == 403
    assert http.get(f"/v1/sessions/{name}").status_code == 404


@pytest.mark.parametrize(
    "host", ["localhost", "LOCALHOST:9000", "127.0.0.1:8750", "[::1]:8750", "a.localhost"]
)
def test_its_own_pages_are_served_under_any_loopback_name(http, name, host):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert http.put(f"/v1/sessions/{name}", content=SGD, headers=headers).status_code == 201


def test_a_link_from_another_site_may_be_followed(http):
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert http.get("/healthz", headers=headers).status_code == 200


def test_with_a_key_any_host_is_served_and_only_named_origins_get_cors(keyed):
    def allowed(response):
        return response.headers.get("Access-Control-Allow-Origin")

    asking = {"Access-Control-Request-Method": "PUT", "Access-Control-Request-Headers": "authorization"}
    with keyed.http(headers={"Host": "gradwire.example"}) as http:
        for origin in ("https://app.example", "http://b.example"):
            assert allowed(http.options("/v1/sessions/a", headers={"Origin": origin, **asking})) == origin
            refused = http.get("/v1/sessions", headers={"Origin": origin})
            assert (refused.status_code, allowed(refused)) == (401, origin)
        assert not allowed(http.options("/v1/sessions/a", headers={"Origin": "https://c.example", **asking}))
        assert http.get("/v1/sessions", headers={"Authorization": f"Bearer {keyed.key}"}).status_code == 200


def test_a_named_origin_needs_no_key(tmp_path):
    env = {"GRADWIRE_CORS_ORIGIN": "http://localhost:5173"}
    with Server(tmp_path, "--no-worker", env=env) as server, server.http() as http:
        served = http.get("/v1/sessions", headers={"Origin": "http://localhost:5173"})
        assert (served.status_code, served.headers["Access-Control-Allow-Origin"]) == (200, *env.values())
        assert http.get("/v1/sessions", headers={"Origin": "http://localhost:5174"}).status_code == 403
