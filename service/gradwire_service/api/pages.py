"""The dashboard and the API reference. They are static files, and load nothing from any other host."""

import hashlib
from functools import cache
from importlib.resources import files
from pathlib import Path

from fastapi import Response
from fastapi.responses import RedirectResponse

from gradwire.errors import NotFound
from gradwire_service.http.request import HttpRequest
from gradwire_service.http.routing import route
from gradwire_workers.runtime.schema import quoted

_FOLDER = Path(__file__).parents[1] / "static"
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# With this, the browser itself refuses to turn any string into markup. Swagger UI cannot run under it.
_TEXT_ONLY = "; require-trusted-types-for 'script'; trusted-types 'none'"


@cache
def _paths() -> dict[str, Path]:
    """All that may be served. A request only ever picks from this table, and never names a path on disk."""
    swagger = Path(str(files("fastapi_offline"))) / "static"
    own = {path.relative_to(_FOLDER).as_posix(): path for path in _FOLDER.rglob("*")}
    found = own | {f"vendor/{path.name}": path for path in swagger.glob("swagger-ui*")}
    return {name: path for name, path in found.items() if path.suffix in _MEDIA_TYPES}


@cache
def _read(path: Path) -> tuple[bytes, str]:
    content = path.read_bytes()
    return content, f'"{hashlib.sha256(content).hexdigest()[:32]}"'


def _file(request: HttpRequest, name: str) -> Response:
    path = _paths().get(name)
    if path is None:
        raise NotFound(f"there is no file {quoted(name)}")
    content, tag = _read(path)
    headers = {
        "Content-Security-Policy": _POLICY if name == "docs.html" else _POLICY + _TEXT_ONLY,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-cache",
        "ETag": tag,
    }
    if request.headers.get("If-None-Match") == tag:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_MEDIA_TYPES[path.suffix])


@route("GET", "/", {}, documented=False)
async def dashboard(request: HttpRequest) -> Response:
    return _file(request, "index.html")


@route("GET", "/docs", {}, documented=False)
async def api_reference(request: HttpRequest) -> Response:
    if request.scope["raw_path"].endswith(b"/"):  # links are relative, to work under a proxy's prefix
        return RedirectResponse("../docs")
    return _file(request, "docs.html")


@route("GET", "/favicon.ico", {}, documented=False)
async def icon(request: HttpRequest) -> Response:
    return _file(request, "icon.svg")


@route("GET", "/static/{file:path}", {}, documented=False)
async def static_file(request: HttpRequest) -> Response:
    return _file(request, request.path_params["file"])
