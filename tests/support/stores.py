"""The three blob stores, with a real S3 server on loopback."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import httpx
import pytest

from tests.support.paths import ROOT
from tests.support.processes import Process, free_port

STORES = ["redis", "folder", "s3"]
OUTSIDE = STORES[1:]
WEED = shutil.which("weed") or shutil.which("weed", path=ROOT / ".tools" / "bin")
_BUCKET = "blobs"


def on_loopback(folder):
    """The flags that keep a SeaweedFS server in this folder, and on free ports of the loopback address."""
    folder.mkdir(parents=True, exist_ok=True)
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    return {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.port.iceberg": 0, **ports}


class SeaweedFS(Process):
    """`variables` lead a client to it. They always name an endpoint and keys, so no other host is asked."""

    def __init__(self, folder):
        folder = Path(folder)
        flags = on_loopback(folder)
        identity = {
            "name": "test",
            "credentials": [{"accessKey": "test", "secretKey": "test"}],
            "actions": ["Admin"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags |= {
            "s3": "true",
            "s3.config": folder / "s3.json",
            "master.telemetry": "false",
            "master.peers": "none",
        }
        flags |= {"volume.preStopSeconds": 0, "volume.max": 200, "master.volumeSizeLimitMB": 1000}
        super().__init__(
            [WEED, "server", *(f"-{name}={value}" for name, value in flags.items())], folder / "weed.log"
        )
        self._filer = f"http://127.0.0.1:{flags['filer.port']}"
        self.variables = {
            "AWS_ENDPOINT": f"http://127.0.0.1:{flags['s3.port']}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
        }

    def ready(self):
        """Writing a file through the filer also makes the bucket."""
        try:
            with httpx.Client(trust_env=False, timeout=5) as http:
                written = http.put(f"{self._filer}/buckets/{_BUCKET}/ready", content=bytes(5000))
                return written.is_success and http.get(self.variables["AWS_ENDPOINT"] + "/status").is_success
        except httpx.TransportError:
            return False

    def stop(self):
        self.kill()


def address(store, folder, request):
    """A new, empty store, as `--blobs` names it."""
    if store == "s3":
        request.getfixturevalue("s3")
        return f"s3://{_BUCKET}/{Path(folder).name}"
    return str(Path(folder) / "blobs") if store == "folder" else store


@contextmanager
def running(store, folder):
    """The same outside pytest, with an S3 server of its own."""
    if store != "s3":
        yield address(store, folder, None)
        return
    with SeaweedFS(Path(folder) / "s3") as server, patch.dict(os.environ, server.variables):
        yield f"s3://{_BUCKET}/run"


def require_weed():
    pytest.importorskip("obstore")
    if WEED is None:
        pytest.skip("needs SeaweedFS's weed")
