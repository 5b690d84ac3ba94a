"""Every route, with every kind of caller."""

import time
from urllib.parse import quote

import pytest

import gradwire
from gradwire_service.api import OPERATIONS
from tests.support.wire import Wire, head

S = "/v1/sessions/{name}"
# The least caller who is let in: anyone, a participant of this session, or the key's holder.
WHO = {
    ("GET", "/"): "anyone",
    ("GET", "/docs"): "anyone",
    ("GET", "/static/{file:path}"): "anyone",
    ("GET", "/favicon.ico"): "anyone",
    ("GET", "/openapi.json"): "anyone",
    ("GET", "/healthz"): "anyone",
    ("GET", "/readyz"): "anyone",
    ("GET", S): "participant",
    ("GET", f"{S}/parameters"): "participant",
    ("POST", f"{S}/updates"): "participant",
    ("POST", f"{S}/evaluations"): "participant",
    ("GET", f"{S}/secure"): "participant",
    **{("POST", f"{S}/secure/{m}"): "participant" for m in ("keys", "shares", "update", "unmask", "leave")},
    ("GET", f"{S}/evaluations"): "key",
    ("GET", f"{S}/events"): "key",
    ("GET", "/metrics"): "key",
    ("GET", "/v1/optimizers"): "key",
    ("GET", "/v1/workers"): "key",
    ("GET", "/v1/sessions"): "key",
    ("PUT", S): "key",
    ("PATCH", S): "key",
    ("DELETE", S): "key",
    ("POST", f"{S}/step"): "key",
    ("PUT", f"{S}/parameters"): "key",
    ("POST", f"{S}/read"): "key",
    ("POST", f"{S}/round"): "key",
    ("GET", f"{S}/checkpoint"): "key",
    ("PUT", f"{S}/checkpoint"): "key",
    ("POST", f"{S}/load"): "key",
    ("GET", f"{S}/backup"): "key",
    ("PUT", f"{S}/backup"): "key",
    ("GET", "/v1/storage"): "key",
    ("POST", f"{S}/fork"): "key",
    ("GET", f"{S}/versions"): "key",
    ("PUT", f"{S}/versions/{{label}}"): "key",
    ("GET", f"{S}/versions/{{label}}"): "key",
    ("DELETE", f"{S}/versions/{{label}}"): "key",
    ("POST", f"{S}/rewind"): "key",
    ("GET", f"{S}/history"): "key",
    ("POST", f"{S}/history"): "key",
    ("POST", f"{S}/tokens"): "key",
    ("GET", f"{S}/tokens"): "key",
    ("DELETE", f"{S}/tokens"): "key",
}


def test_the_table_has_every_route():
    assert {(operation.method, operation.path) for operation in OPERATIONS} <= set(WHO)


@pytest.mark.parametrize(("method", "path"), WHO)
def test_a_route_lets_in_only_its_callers(keyed, owner, trial, name, method, path):
    def token_of(session, **options):
        return session.create_token("a", **options)["token"]

    other = owner.create(name, federation={"quorum": 2})
    of_a_replaced_session = token_of(other)
    owner.create(name, federation={"quorum": 2}, if_exists="replace")
    revoked = token_of(trial)
    trial.revoke_tokens(client="a")
    expired = token_of(trial, expires_in_s=0.001)
    own = token_of(trial)
    time.sleep(0.002)
    strangers = ["", "Bearer", "Bearer wrong", f"Bearer {keyed.key[:-1]}", f"Bearer {keyed.key}x"]
    strangers += [f"Basic {keyed.key}", keyed.key, "Bearer gwt_", "Bearer gwt_%%%.x", f"Bearer {own[:-1]}"]
    strangers += [f"Bearer {token}" for token in (revoked, expired, of_a_replaced_session)]
    # Another session's secret, under this session's name.
    strangers.append(f"Bearer {own.partition('.')[0]}.{token_of(other).partition('.')[2]}")
    expected = dict.fromkeys(strangers, 401) | {f"Bearer {token_of(other)}": 403}
    expected[f"Bearer {own}"] = 403 if WHO[method, path] == "key" else None
    expected[f"bearer {keyed.key}"] = None

    url = path.replace("{name}", quote(trial.name, safe="")).replace("{file:path}", "icon.svg")
    found = {}
    with keyed.http() as http:
        for caller in expected:
            status = http.request(
                method, url, headers={"Authorization": caller} if caller else {}
            ).status_code
            assert status < 500
            found[caller] = status if status in (401, 403) else None

    assert found == (dict.fromkeys(expected) if WHO[method, path] == "anyone" else expected)


@pytest.mark.parametrize(
    "path",
    ["/static/../v1/sessions", "//v1/sessions", "/%76%31/sessions", "/healthz/../metrics", "/V1/workers"],
)
def test_no_spelling_of_a_path_gets_past_the_key(keyed, path):
    with Wire(keyed, head("GET", path)) as wire:
        assert wire.answer()[0] in (401, 404)


def test_a_stranger_is_refused_before_the_body_is_sent(keyed):
    with Wire(keyed, head("POST", "/v1/sessions/a/step", 10**9, {"Expect": "100-continue"})) as wire:
        assert wire.socket.recv(12) == b"HTTP/1.1 401"


def test_the_sdk_names_a_wrong_key(keyed):
    with keyed.client(api_key="guess") as client, pytest.raises(gradwire.Unauthorized, match="key is wrong"):
        client.sessions()
