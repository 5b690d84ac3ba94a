"""Plug-in packages in a folder, laid out as an installer would, for a process that has it on its path."""

import os
import shutil
import tomllib

from tests.support.paths import ROOT

EXAMPLE = ROOT / "examples/plugin"


def lay_out(folder, package, version, entry_points, **modules):
    """`entry_points` maps each group to its names and targets. It replaces any other version."""
    stem = package.replace("-", "_")
    for old in folder.glob(f"{stem}-*.dist-info"):
        shutil.rmtree(old)
    info = folder / f"{stem}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
    groups = (
        "\n".join([f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())])
        for group, entries in entry_points.items()
    )
    (info / "entry_points.txt").write_text("\n\n".join(groups))
    for module, source in modules.items():
        (folder / f"{module}.py").write_text(source)


def lay_out_example(folder, version=None):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    lay_out(folder, project["name"], version or project["version"], project["entry-points"])
    shutil.copytree(EXAMPLE / "gradwire_example", folder / "gradwire_example", dirs_exist_ok=True)


def on_path(folder):
    """The variables of a process that sees the folder's packages."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
