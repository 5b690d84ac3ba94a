"""The views of a federated session, in Chromium."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

import gradwire
from tests.service.static.parts import MARKUP, chart, fill_dialog, pointed_at, stat


def contribute(session, *clients, version=None, **fields):
    version = session.status()["version"] if version is None else version
    for client in clients:
        session.submit(deltas={"w": [1, 1]}, client=client, base_version=version, **fields)


def column(page, heading):
    """The cells of a column of the clients' table."""
    headings = ["Client", "Now", "Lately", "Last heard", "Behind", "Staleness"]
    table = page.locator("table", has=page.get_by_role("columnheader", name="Lately"))
    return table.locator(f"td:nth-child({headings.index(heading) + 1})")


def test_a_client_that_is_always_late_stays_missing(page, visit, make):
    session = make(federation={"quorum": 2})
    session.create_token("silent")
    session.create_token("gone")
    session.revoke_tokens(client="gone")
    contribute(session, "a", "once")
    visit(session=session.name)
    for version in (1, 2, 3):
        contribute(session, "a", "b")
        with pytest.raises(gradwire.Stale):
            contribute(session, MARKUP, version=version)
    contribute(session, "b")
    expect(page.get_by_role("row", name="b in in 3 of the last 4 this round 0 0")).to_be_visible()
    expect(column(page, "Client")).to_have_text([MARKUP, "silent", "once", "a", "b"])
    expect(column(page, "Now")).to_have_text(["missing", "missing", "missing", "waiting", "in"])
    expect(column(page, "Behind")).to_have_text(["–", "–", "3", "0", "0"])
    expect(column(page, "Last heard").first).to_have_text(re.compile("^refused .* ago: stale$"))
    expect(stat(page, "Missing")).to_have_text("3")
    expect(page.get_by_role("row", name=f"site Refused {MARKUP}")).to_have_count(3)
    expect(page.locator("img")).to_have_count(1)  # the logo


def test_a_client_that_was_not_asked_is_not_missing(page, visit, make):
    session = make(federation={"cohort": []})
    visit(session=session.name)
    expect(stat(page, "Waits for")).to_have_text("a cohort")
    for cohort, clients in (("abc", "ab"), ("ad", "ad"), ("abcd", "")):
        session.set_cohort(list(cohort))
        contribute(session, *clients)
        if cohort == "abc":
            session.close_round()
    expect(page.get_by_role("heading", name="Round 3")).to_be_visible()
    expect(column(page, "Client")).to_have_text(["c", "b", "a", "d"])
    expect(column(page, "Now")).to_have_text(["missing", "waiting", "waiting", "waiting"])
    session.set_cohort(["a", "b"])
    contribute(session, "a")
    expect(column(page, "Now")).to_have_text(["late", "not asked", "in", "not asked"])


def test_a_round_says_when_it_will_close_or_what_it_waits_for(page, visit, make):
    session = make(federation={"quorum": 5, "min_clients": 3, "deadline_s": 10_799})
    visit(session=session.name)
    expect(stat(page, "Waits for")).to_have_text("3 more clientsthen until 3 h 0 min after the first")
    contribute(session, "a", "b", "c")
    expect(page.locator(".ring")).to_have_text("3 of 5 in")
    expect(stat(page, "Closes")).to_have_text(
        re.compile(r"^in (3 h 0|2 h 5\d) minat .*, or with 2 more clients$")
    )
    session.configure(federation={"min_clients": 4, "deadline_s": 0.001})
    expect(stat(page, "Waits for")).to_have_text("1 more clientits deadline has passed")
    expect(stat(page, "Closes")).to_have_count(0)

    page.get_by_role("button", name="Close now").click()
    expect(fill_dialog(page, "Close")).to_have_count(0)
    assert session.history()[-1]["participants"] == ["a", "b", "c"]
    contribute(session, "a")
    expect(page.locator(".ring")).to_have_text("1 of 5 in")
    page.get_by_role("button", name="Abandon").click()
    session.abandon_round()
    contribute(session, "b")
    expect(fill_dialog(page, "Abandon")).to_contain_text("That round has ended already")
    page.keyboard.press("Escape")
    expect(page.get_by_role("heading", name="Round 3")).to_be_visible()
    page.get_by_role("button", name="Abandon").click()
    expect(fill_dialog(page, "Abandon")).to_have_count(0)
    assert session.status()["round"]["last_abandoned"]["participants"] == ["b"]


@pytest.mark.parametrize(("button", "verb"), [("Close now", "Close"), ("Abandon", "Abandon")])
def test_ending_a_round_spares_a_session_that_takes_the_name_at_the_last_moment(
    page, visit, make, button, verb
):
    session = make(federation={"quorum": 2})
    contribute(session, "old")

    def replace_first(route):
        contribute(make(federation={"quorum": 2}, if_exists="replace"), "new")
        route.continue_()

    page.route("**/round", replace_first)
    visit(session=session.name)
    page.get_by_role("button", name=button).click()
    with page.expect_response("**/round") as answer:
        fill_dialog(page, verb)
    assert answer.value.status == 409
    expect(page.get_by_role("dialog").get_by_role("alert")).not_to_be_empty()
    assert session.status()["round"]["clients"] == ["new"]


@pytest.mark.parametrize("federation", [{"mode": "async"}, {"mode": "buffered", "quorum": 1}])
def test_every_client_is_listed_and_the_stalest_first(page, visit, make, federation):
    session = make(federation=federation)
    contribute(session, "silent")
    for number in range(1, 60):
        contribute(session, f"site-{number}", version=number)
    contribute(session, "slow", version=1)
    visit(session=session.name)
    expect(column(page, "Client")).to_have_count(50)
    assert column(page, "Client").all_inner_texts()[:4] == ["silent", "site-1", "slow", "site-2"]
    assert column(page, "Behind").all_inner_texts()[:4] == ["60", "59", "0", "58"]
    assert column(page, "Staleness").all_inner_texts()[:4] == ["0", "0", "59", "0"]
    assert session.history()[-1]["staleness"] == [59]
    expect(chart(page, "Mean staleness").locator(".latest")).to_have_text("59")
    page.locator("main").get_by_role("button", name="Next").click()
    expect(column(page, "Client")).to_have_text([f"site-{number}" for number in range(49, 60)])
    page.get_by_label("Filter clients").fill("SL")
    expect(column(page, "Client")).to_have_text(["slow"])
    expect(page.get_by_role("button", name="Change rate")).to_have_count(
        int(federation["mode"] == "buffered")
    )


def test_the_clients_of_a_round_too_large_for_the_history_to_name(page, visit, make):
    names = [f"site-{number}" for number in range(258)]
    session = make(federation={"cohort": names, "quorum": 257})
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: contribute(session, name, version=0), names[:99] + names[100:]))
    assert "participants" not in session.history()[-1]
    visit(session=session.name)
    expect(stat(page, "Missing")).to_have_text("1")
    expect(column(page, "Client").first).to_have_text("site-99")
    expect(page.get_by_role("row", name="site-0 waiting in 1 of the last 1")).to_be_visible()


def test_evaluations_by_site(page, visit, make):
    session = make(federation={"quorum": 2})
    for version in (0, 1):
        contribute(session, "a", version=version, metrics={"loss": 4 - version})
        contribute(session, MARKUP, version=version, metrics={"loss": 8 - version})
        session.evaluate({"score": 1}, client="a", version=version + 1, weight=3)
    visit(session=session.name)
    by_site = page.locator("section", has=page.get_by_role("heading", name="By site"))
    expect(pointed_at(page, "loss", 1, by_site)).to_have_text(f"version 2{MARKUP}7a3")
    session.evaluate({"score": 5}, client=MARKUP, version=1)  # late, for an older version
    expect(page.get_by_role("row", name=re.compile("^<img.* 7 5$"))).to_be_visible()
    expect(pointed_at(page, "score (evaluation)", 0, by_site)).to_have_text(f"version 1{MARKUP}5a1")
    expect(pointed_at(page, "score (evaluation)", 0)).to_have_text(f"version 1{session.name}2")
    page.get_by_role("button", name=MARKUP).click()
    expect(pointed_at(page, "loss", 1, by_site)).to_have_text("version 2a3")


def test_epsilon_is_never_understated_and_stands_against_its_budget(page, visit, make):
    pytest.importorskip("dp_accounting")
    privacy = {"clip_norm": 1, "noise_multiplier": 2, "max_epsilon": 3}
    session = make(federation={"quorum": 2, "privacy": privacy})
    visit(session=session.name)
    contribute(session, "a", "b")
    assert 1.99 < session.status()["privacy"]["epsilon"] < 1.995  # The nearest would be 1.99.
    expect(stat(page, "ε spent")).to_have_text("2of 3 at δ = 1e-5, 1 round")
    expect(page.get_by_role("progressbar")).to_have_js_property(
        "value", session.status()["privacy"]["epsilon"]
    )
    contribute(session, "a", "b")
    expect(stat(page, "Opens")).to_have_text("neverthe privacy budget is spent")


def test_looking_draws_no_cohort_and_a_short_draw_says_what_follows(page, visit, make):
    session = make(federation={"sample": {"count": 2}, "deadline_s": 3000})
    for client in "abc":
        session.create_token(client)
    visit(session=session.name)
    expect(stat(page, "Waits for")).to_have_text("its draw")
    expect(column(page, "Client")).to_have_text(["a", "b", "c"])
    assert "cohort_drawn" not in [event["type"] for event in session.events()]
    drawn = session.status()["round"]["cohort"]
    contribute(session, drawn[0])
    expect(stat(page, "Waits for")).to_contain_text("1 more clientor is drawn again in")
    session.set_cohort(drawn)
    expect(stat(page, "Waits for")).to_have_text("1 more client")


def test_a_secure_round_shows_its_phase_and_who_is_awaited(page, visit, make, client):
    session = make(federation={"secure": {"phase_s": 600}, "cohort": list("abcd")})
    trained = threading.Event()

    def take_part(site):
        turn = next(client.session(session.name).rounds(site, timeout_s=120))
        if site == "d":
            trained.wait(120)
        turn.submit({"w": [3, 4]})

    visit(session=session.name)
    phase = page.locator("[aria-current=step]")
    with ThreadPoolExecutor(4) as pool:
        sites = [pool.submit(take_part, site) for site in "abc"]
        try:
            expect(page.get_by_text("3 members so far")).to_be_visible()
            expect(phase).to_have_text("Keys")
            expect(column(page, "Now")).to_have_text(["joined", "joined", "joined", "waiting"])
            sites.append(pool.submit(take_part, "d"))
            expect(phase).to_have_text("Masked updates")
            expect(column(page, "Now")).to_have_text(["awaited", "in", "in", "in"])
            expect(stat(page, "Phase ends")).to_contain_text("or with 1 more site")
            trained.set()
            for site in sites:
                site.result()
        except BaseException:
            trained.set()
            session.delete()  # This ends the sites' waits.
            raise
    expect(page.get_by_role("heading", name="Round 2")).to_be_visible()
