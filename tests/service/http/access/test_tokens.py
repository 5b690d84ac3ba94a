import json
from urllib.parse import quote

import pytest

import gradwire
from tests.support.wire import Wire, head


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def path(session):
    return f"/v1/sessions/{quote(session.name, safe='')}"


def test_a_token_contributes_as_its_own_client_only(keyed, trial):
    with keyed.client(api_key=trial.create_token("a")["token"]) as client:
        site = client.session(trial.name)
        with pytest.raises(gradwire.Forbidden):
            site.submit(parameters={"w": [100.0]}, client="b", base_version=0)
        site.submit(parameters={"w": [1.0]}, base_version=0)
        assert site.status()["round"]["clients"] == ["a"]
        trial.submit(parameters={"w": [3.0]}, client="b", base_version=0)
        assert site.parameters(after=0)["w"].tolist() == [2.0]


def test_tokens_are_listed_without_secrets_and_revoked_by_client_or_id(trial):
    made = [trial.create_token("a"), trial.create_token("a", expires_in_s=3600), trial.create_token("b")]
    assert made[1]["expires"] == made[1]["created"] + 3600
    assert trial.tokens() == [{k: v for k, v in token.items() if k != "token"} for token in made]
    trial.revoke_tokens(id=made[0]["id"])
    assert [token["id"] for token in trial.tokens()] == [made[1]["id"], made[2]["id"]]
    trial.revoke_tokens(client="a")
    with pytest.raises(gradwire.NotFound, match="'B'"):
        trial.revoke_tokens(client="B")
    with pytest.raises(gradwire.Invalid, match="client="):
        trial.revoke_tokens()
    assert [token["client"] for token in trial.tokens()] == ["b"]


def test_repeats_make_one_token_and_revoke_once(keyed, trial):
    url = f"{path(trial)}/tokens"
    with keyed.http(headers={**bearer(keyed.key), "Idempotency-Key": "once"}) as http:
        secrets = [http.post(url, json={"client": "a"}).json()["token"] for _ in range(2)]
        assert len(trial.tokens()) == 1
        assert [http.get(path(trial), headers=bearer(secret)).status_code for secret in secrets] == [200, 200]
        assert http.delete(url, params={"client": "a"}).status_code == 204
        assert [http.get(path(trial), headers=bearer(secret)).status_code for secret in secrets] == [401, 401]
        later = trial.create_token("a")
        assert http.delete(url, params={"client": "a"}).status_code == 204
    assert [token["id"] for token in trial.tokens()] == [later["id"]]


def test_tokens_die_with_their_session_and_stay_out_of_its_copies(keyed, owner, trial, name):
    token = trial.create_token("a")["token"]
    assert trial.fork(name).tokens() == []
    trial.delete()
    with pytest.raises(gradwire.NotFound):
        trial.create_token("a")
    owner.create(trial.name, federation={"quorum": 2})
    with keyed.client(api_key=token) as client, pytest.raises(gradwire.Unauthorized):
        client.session(trial.name).status()


def test_a_token_revoked_during_an_upload_contributes_nothing(keyed, trial):
    body = json.dumps({"parameters": {"w": [1]}, "base_version": 0}).encode()
    headers = {**bearer(trial.create_token("a")["token"]), "Expect": "100-continue"}
    with Wire(keyed, head("POST", f"{path(trial)}/updates", len(body), headers)) as wire:
        assert b"100 Continue" in wire.socket.recv(100)
        trial.revoke_tokens(client="a")
        wire.send(body)
        assert wire.answer()[0] == 401
    assert trial.status()["round"]["received"] == 0


def test_a_token_revoked_during_a_wait_gets_no_parameters(keyed, trial):
    headers = bearer(trial.create_token("a")["token"])
    with Wire(keyed, head("GET", f"{path(trial)}/parameters?after=0&wait=60", headers=headers)) as wire:
        trial.status()
        trial.revoke_tokens(client="a")
        trial.set_parameters({"w": [5.0]})
        assert wire.answer()[0] == 401


def test_no_secret_is_stored_logged_or_shown(keyed, trial):
    token = trial.create_token("a")["token"]
    with keyed.http(headers=bearer(keyed.key)) as http:
        shown = [
            http.get(url, headers=bearer(secret)).content
            for url in ("/metrics", "/v1/workers", path(trial), f"{path(trial)}/checkpoint", "/v1/nothing")
            for secret in (keyed.key, token, f"{token}x", f"{keyed.key}x")
        ]
    stored = b"".join(file.read_bytes() for file in keyed.data.rglob("*") if file.is_file())
    assert b'"client":"a"' in stored
    assert '"route": "get_metrics"' in keyed.output()
    for text in (*shown, stored, keyed.output().encode()):
        assert keyed.key.encode() not in text
        assert token.partition(".")[2].encode() not in text
