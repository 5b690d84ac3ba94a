import shutil

import pytest

from tests.support import typescript


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    if not shutil.which("npm") or not (typescript.SOURCE / "node_modules").exists():
        pytest.skip("needs npm, and `npm ci` in clients/typescript")
    return typescript.pack(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="session")
def project(packed, tmp_path_factory):
    return typescript.install(packed, tmp_path_factory.mktemp("project"))


@pytest.fixture
def script(project, name):
    """Writes a program that can import the installed package, and gives the command that runs it."""

    def write(code):
        path = project / f"{name}.js"
        path.write_text(f'import {{ Client, decode, encode, floats }} from "gradwire";\n{code}')
        return ["node", path]

    return write
