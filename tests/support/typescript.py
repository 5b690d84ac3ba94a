"""The TypeScript client as users get it: packed, and installed in a project outside the checkout."""

import shutil
import subprocess

from tests.support.paths import ROOT
from tests.support.processes import environment

SOURCE = ROOT / "clients/typescript"
_MADE = shutil.ignore_patterns("node_modules", "dist", "openapi.ts", "*.tgz")


def run(*command, cwd, **variables):
    """What the command prints. It must succeed."""
    arguments = [str(part) for part in command]
    done = subprocess.run(arguments, cwd=cwd, env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pack(folder):
    """Packs a clean copy under `folder`, so that two builds never meet, and returns the copy."""
    copy = shutil.copytree(SOURCE, folder / "clients/typescript", ignore=_MADE)
    (folder / "openapi").symlink_to(ROOT / "openapi")
    (copy / "node_modules").symlink_to(SOURCE / "node_modules")
    run("npm", "pack", cwd=copy)
    return copy


def install(packed, project):
    """Makes `project` a project of ES modules, with the package that `pack` made."""
    (project / "package.json").write_text('{"type": "module"}')
    run("npm", "install", "--offline", "--no-audit", *packed.glob("*.tgz"), cwd=project)
    return project
