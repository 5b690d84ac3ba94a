"""Finds the parts of a page."""

KEY = "a+key/that-is-long-enough-for-a-server="
MARKUP = "<img src=x onerror=alert(1)>&amp;\"'/#?%2F+ é"


def chart(page, title):
    return page.get_by_role("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


def stat(page, label):
    return page.locator(".stat", has=page.get_by_text(label, exact=True)).locator("dd")


def pointed_at(page, title, share, within=None):
    """The tooltip at this share of the width of the first chart with that title."""
    figure = chart(page, title) if within is None else within.locator(chart(page, title))
    area = figure.first.locator(".u-over")
    area.hover(position={"x": 1 + (area.bounding_box()["width"] - 2) * share, "y": 100})
    return figure.first.locator(".tip")


def fill_dialog(page, verb, **fields):
    """Fills the open dialog's fields by their labels, and presses its button."""
    dialog = page.get_by_role("dialog")
    for label, text in fields.items():
        dialog.get_by_label(label.replace("_", " ")).fill(text)
    dialog.get_by_role("button", name=verb).click()
    return dialog
