"""The list, the workers and the look of the pages, in Chromium."""

import re

from playwright.sync_api import expect

from tests.service.static.parts import stat


def test_the_list_pages_searches_and_works_by_keyboard(page, visit, make, client, name):
    for index in range(205):
        make(f"{index:03}", parameters=None)
    visit()
    names = page.locator("aside .name")
    expect(names).to_have_count(100)
    page.keyboard.press("/")
    page.keyboard.type(f"{name}:".upper())
    expect(names.first).to_have_text(f"{name}:000")
    for first in (100, 200):
        page.get_by_role("button", name="Next").click()
        expect(names.first).to_have_text(f"{name}:{first}")
    expect(page.get_by_role("status")).to_have_text("201–205")
    expect(page.get_by_role("button", name="Next")).to_be_disabled()
    page.get_by_role("button", name="Previous").click()
    expect(names.first).to_have_text(f"{name}:100")

    # The answer for the next page comes only after another search has been typed.
    held = []
    page.route(re.compile("after=.*199"), lambda route: held.append(route))
    with page.expect_request(re.compile("after=.*199")):
        page.get_by_role("button", name="Next").click()
    page.get_by_role("searchbox").fill(f"{name}:1")
    held[0].continue_()
    page.unroute_all()
    expect(page.get_by_role("status")).to_have_text("100 sessions")

    page.get_by_role("searchbox").fill(f"{name}:20")
    expect(names).to_have_count(5)
    for key in ("ArrowDown", "ArrowDown", "ArrowDown", "ArrowUp"):
        page.keyboard.press(key)
    make("200-new")
    expect(names).to_have_count(6)  # the focus must outlast a refresh
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{name}:201")
    expect(page.get_by_text("No parameters yet")).to_be_visible()

    page.get_by_role("searchbox").fill(f"{name}:")
    for first in (100, 200):
        page.get_by_role("button", name="Next").click()
        expect(names.first).to_have_text(f"{name}:{first}")
    for session in client.sessions(search=f"{name}:2"):
        client.session(session["name"]).delete()
    expect(page.get_by_role("status")).to_have_text("101–200")


def test_space_ticks_the_row_that_has_the_focus(page, visit, make, name):
    sessions = [make(suffix) for suffix in "abc"]
    visit()
    page.get_by_role("searchbox").fill(f"{name}:")
    expect(page.locator("aside li")).to_have_count(3)
    for key in ("ArrowDown", "Space", "ArrowDown", "ArrowDown", "Space"):
        page.keyboard.press(key)
    expect(page.locator("main a.session")).to_have_text([sessions[0].name, sessions[2].name])


def test_names_that_differ_only_at_the_end_are_shown_whole(page, visit, make, name):
    sessions = [make(f"{'resnet50-imagenet-' * 6}seed-{seed}") for seed in (1, 2)]
    visit(compare=[session.name for session in sessions])
    page.get_by_role("searchbox").fill(f"{name}:")
    expect(page.locator("aside li")).to_have_count(2)
    names = page.get_by_text(sessions[1].name)
    expect(names).to_have_count(2)  # in the list and in the legend
    for shown in names.all():
        assert shown.evaluate(
            """(name) => {
              const last = new Range();
              last.setStart(name.firstChild, name.firstChild.length - 1);
              last.setEndAfter(name.firstChild);
              const { x, y, width, height } = last.getBoundingClientRect();
              return document.elementFromPoint(x + width / 2, y + height / 2) === name;
            }"""
        )


def test_workers_and_the_room_left(page, visit, client):
    (worker,) = client.workers()
    visit()
    page.get_by_role("link", name="Workers").click()
    row = page.get_by_role("row", name=f"{worker['id']} {worker['device']}")
    expect(row).to_contain_text("s ago")
    expect(row.get_by_role("progressbar")).to_have_attribute("max", str(worker["memory_bytes"]))
    storage = {"blobs": "s3", "redis_used_bytes": 2048, "redis_free_bytes": None, "disk_free_bytes": 3 << 29}
    expect(stat(page, "Left on disk")).to_have_text(re.compile(r"^[\d.]+ [MGT]iB$"))
    page.route("**/v1/storage", lambda route: route.fulfill(json=storage))
    expect(stat(page, "Left on disk")).to_have_text("1.5 GiB")
    expect(stat(page, "Left in Redis")).to_contain_text("no maxmemory")


def test_nothing_is_wider_than_a_phone(page, visit, make):
    long = "W" * 180
    session = make(long, parameters={long: [1]}, federation={"cohort": [long, "b"]})
    session.report({long: 1, "loss": 2})
    page.set_viewport_size({"width": 340, "height": 700})
    for view in ({"session": session.name}, {"compare": session.name}, {"workers": ""}):
        page.goto("about:blank")
        visit(**view)
        expect(page.locator("main td").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_the_theme_follows_the_system_until_it_is_switched(page, visit):
    light, dark = "rgb(246, 247, 250)", "rgb(14, 16, 22)"
    visit()
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_role("button", name="light and dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_only_the_pages_own_files_are_served(http):
    reply = http.get("/")
    assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
    assert "unsafe" not in reply.headers["Content-Security-Policy"]
    assert http.get("/", headers={"If-None-Match": reply.headers["ETag"]}).status_code == 304
    for path in ("js", "..%2Fapp.py", "%2E%2E/app.py", "js/%00.js"):
        assert http.get(f"/static/{path}").json()["code"] == "not_found"
