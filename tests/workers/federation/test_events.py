"""The audit trail."""

import pytest

import gradwire
from gradwire_workers.store import events
from tests.support.fleets import direct, synchronously
from tests.support.processes import Redis, Server


def told(session, *fields):
    return [
        (event["type"], event["by"], *(event[f] for f in fields if f in event)) for event in session.events()
    ]


def test_every_action_is_recorded_once_and_outlives_a_crash_and_a_restore(tmp_path):
    with Server(tmp_path) as server, server.client() as client, server.http() as http:
        session = client.create("s", parameters={"w": 0}, federation={"quorum": 3}, keep={"last": 2})
        for _ in range(2):  # Each is repeated under its key.
            session.configure(federation={"quorum": 4}, lr_scale=0.5, key="configure")
            http.post("/v1/sessions/s/tokens", json={"client": "a"}, headers={"Idempotency-Key": "token"})
            session.set_cohort(["a", "b"], key="cohort")
            with pytest.raises(gradwire.NotInCohort):
                session.submit(deltas={"w": 1}, client="x", base_version=0, key="refused")
        for end in (session.abandon_round, session.close_round):
            session.submit(deltas={"w": 1}, client="a", base_version=0)
            end()
        session.rewind(0)
        session.revoke_tokens(client="a")
        forks = [session.fork("fork", key="fork") for _ in range(2)]
        session.checkpoint()
        session.backup(tmp_path / "backup")
        server.kill()
        server.start()

        expected = [
            ("created", "owner"),
            ("settings_changed", "owner"),
            ("token_created", "owner", "a"),
            ("cohort_set", "owner", ["a", "b"]),
            ("refused", "site", "x", "not_in_cohort"),
            ("round_abandoned", "owner"),
            ("round_closed", "owner"),
            ("rewound", "owner", 0),
            ("token_revoked", "owner", "a"),
            ("forked", "owner", "fork"),
            ("exported", "owner", "checkpoint"),
            ("exported", "owner", "backup"),
        ]
        fields = ("client", "code", "cohort", "rewound_to", "name", "file")
        assert told(session, *fields) == expected
        trail = session.events()
        assert trail[1]["changes"] == {
            "federation.quorum": {"old": 3, "new": 4},
            "lr_scale": {"old": 1, "new": 0.5},
        }
        assert session.events(after=trail[8]["id"]) == trail[9:]
        page = http.get("/v1/sessions/s/events", params={"limit": 5}).json()
        assert page == {"events": trail[:5], "next": trail[4]["id"]}
        assert told(forks[0], "source", "forked_from") == [("created", "owner", "fork", "s")]

        elsewhere = client.restore_backup("other", tmp_path / "backup")
        assert elsewhere.events()[:-1] == trail[:-1]
        client.restore_backup(
            "s", tmp_path / "backup", if_exists="replace"
        )  # It cannot erase what came later.
        assert told(session, *fields) == [*expected, ("created", "owner")]
        for name in ("s", "fork", "other"):
            client.session(name).delete()
        with server.redis() as redis:
            assert redis.keys("*events*") == []


def test_a_long_value_gives_way_to_its_digest(federate):
    session = federate({"w": 0}, quorum=1)
    session.configure(federation={"config": "x" * 9998})
    assert session.events()[-1]["changes"]["federation.config"]["new"]["omitted_bytes"] == 10_000


@synchronously
async def test_refusals_are_bounded_and_push_out_no_action(tmp_path):
    with Redis(tmp_path) as redis:
        async with direct(redis.url) as caller:
            await caller.create("s")
            link = caller.fleet.link
            for i in range(2010):
                await events.add(link, "s", {"type": "refused", "by": "site", "client": i}, "", None)
            trail, _ = await events.page(link, "s", 0, 5000)
    assert [event.get("client") for event in trail] == [None, *range(10, 2010)]
