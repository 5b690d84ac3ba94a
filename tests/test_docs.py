"""The code in the manual runs, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT
from tests.support.processes import Server, environment

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
RUNNERS = {"python": [sys.executable, "-c"], "sh": ["bash", "-euo", "pipefail", "-c"]}
# curl exits with 0 on a refusal, which would hide a broken example.
PRELUDES = {"python": "", "sh": 'curl() { command curl --fail-with-body -sS --noproxy "*" "$@"; }\n'}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(blocks(p, r) for r in RUNNERS)], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path):
    with Server(tmp_path / "server") as server:
        env = environment(GRADWIRE_URL=server.url)
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        for language, runner in RUNNERS.items():
            code = re.sub(
                r"(localhost|127\.0\.0\.1):8750",
                f"127.0.0.1:{server.port}",
                "\n".join(blocks(page, language)),
            )
            done = subprocess.run(
                [*runner, PRELUDES[language] + code], cwd=tmp_path, env=env, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr


def outside_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the anchor of each relative link."""
    prose = re.sub(r"`[^`\n]*`", "", outside_blocks(page))
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose)
    return [(page.parent / file if file else page, anchor) for file, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", outside_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_exist(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    assert [(file, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)] == []
