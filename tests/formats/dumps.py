"""Redis's keys as a JSON file, and a server on such a file."""

import base64
import json
from contextlib import contextmanager

from tests.support.processes import Redis, Server


def write(store, path):
    lasting = sorted(key for key in store.scan_iter() if store.ttl(key) < 0)
    dump = {key.decode(): base64.b64encode(store.dump(key)).decode() for key in lasting}
    path.write_text(json.dumps(dump, indent=1) + "\n")


@contextmanager
def serving(path, folder, *flags):
    with Redis(folder / "redis") as redis:
        for key, value in json.loads(path.read_text()).items():
            redis.client().restore(key, 0, base64.b64decode(value))
        with Server(folder, "--redis-url", redis.url, "--device", "numpy", *flags) as server:
            yield server
