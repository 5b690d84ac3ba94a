"""Real Redis deployments on loopback: standalone, with replicas, behind Sentinel, and as a Cluster."""

import shutil
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import quote, urlencode

import pytest
import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from tests.support.processes import Process, Redis, eventually, free_port

PASSWORD = "p@ss/w0rd?#%"  # each of these must be escaped in a URL
SENTINEL_PASSWORD = "another:secret"


def certificate(folder):
    """A new self-signed certificate for 127.0.0.1, and its key."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl program")
    folder.mkdir(parents=True, exist_ok=True)
    public = folder / "cert.pem"
    private = folder / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    arguments = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", public, "-keyout", private]
    subprocess.run([*request.split(), *arguments], check=True, capture_output=True)
    return public, private


class Standalone:
    """One master and its `replicas`. With `secure`, every connection needs TLS and a password."""

    _shards = 1

    def __init__(self, folder, *settings, replicas=0, secure=False):
        self.folder = Path(folder)
        self.settings = settings
        self.replicas = replicas
        self.secure = secure
        self.nodes = []
        self._stack = ExitStack()

    def __enter__(self):
        with self._stack:
            if self.secure:
                self.cert, self._key = certificate(self.folder)
            self._build()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def url(self):
        return self._url("", self.nodes[:1])

    def client(self, node, password=PASSWORD):
        secrets = {"password": password, "ssl": True, "ssl_ca_certs": str(self.cert)} if self.secure else {}
        return redis.Redis("127.0.0.1", node.port, retry=Retry(NoBackoff(), 0), protocol=2, **secrets)

    def ask(self, node, *command):
        """The reply as Redis sent it."""
        with self.client(node) as client:
            client.response_callbacks.clear()
            return client.execute_command(*command)

    def info(self, node, section):
        with self.client(node) as client:
            return client.info(section)

    def masters(self):
        return [node for node in self._running() if self.ask(node, "ROLE")[0] == b"master"]

    def master_of(self, key):
        return self.masters()[0]

    def all_keys(self):
        return sorted(key.decode() for node in self.masters() for key in self.ask(node, "KEYS", "*"))

    def settle(self):
        """Waits until every running replica is in step with a master."""

        def settled():
            with suppress(redis.RedisError):
                states = [self.info(node, "replication") for node in self._running()]
                masters = [state for state in states if state["role"] == "master"]
                online = [v for state in masters for v in state.values() if isinstance(v, dict)]
                confirming = [v for v in online if v["state"] == "online" and v["offset"] > 0]
                return len(confirming) == len(states) - len(masters) and len(masters) == self._shards
            return False

        eventually(settled, what="replication")

    def _build(self):
        master = self._add()
        for _ in range(self.replicas):
            self._add("--replicaof", "127.0.0.1", master.port)
        self.settle()

    def _running(self):
        return [node for node in self.nodes if node.process.poll() is None]

    def _tls(self, port):
        files = {"tls-cert-file": self.cert, "tls-key-file": self._key, "tls-ca-cert-file": self.cert}
        return {"port": 0, "tls-port": port, **files, "tls-auth-clients": "no", "tls-replication": "yes"}

    def _add(self, *settings):
        quick = ["--repl-diskless-sync-delay", 0, "--repl-ping-replica-period", 1]
        node = Redis(self.folder / f"node-{len(self.nodes)}", *quick, *self.settings, *settings)
        if self.secure:
            locked = {**self._tls(node.port), "requirepass": PASSWORD, "masterauth": PASSWORD}
            node.arguments += [str(part) for name, value in locked.items() for part in (f"--{name}", value)]
        self.nodes.append(node.start())
        self._stack.callback(node.kill)
        return node

    def _url(self, kind, seeds, path="", **query):
        hosts = ",".join(f"127.0.0.1:{seed.port}" for seed in seeds)
        if not self.secure:
            return f"redis{kind}://{hosts}{path}"
        query = urlencode({"ssl_ca_certs": self.cert, **query})
        return f"rediss{kind}://:{quote(PASSWORD, safe='')}@{hosts}{path}?{query}"


class Sentinel(Standalone):
    """A master and two replicas, watched by a Sentinel."""

    def __init__(self, folder, *settings, replicas=2, secure=False):
        super().__init__(folder, *settings, replicas=replicas, secure=secure)

    @property
    def url(self):
        return self._url("+sentinel", [self.sentinel], "/main", sentinel_password=SENTINEL_PASSWORD)

    def tell_sentinel(self, *command):
        with self.client(self.sentinel, SENTINEL_PASSWORD) as client:
            return client.execute_command("SENTINEL", *command)

    def masters(self):
        port = int(self.tell_sentinel("GET-MASTER-ADDR-BY-NAME", "main")[1])
        return [node for node in self.nodes if node.port == port]

    def settle(self):
        """Waits for Sentinel too, which needs two more looks at a replica before it would promote it."""

        def knows_all():
            known = [dict(zip(r[::2], r[1::2], strict=True)) for r in self.tell_sentinel("REPLICAS", "main")]
            fit = [r for r in known if (r[b"flags"], r[b"master-link-status"]) == (b"slave", b"ok")]
            return len(fit) == len(self._running()) - 1

        super().settle()
        eventually(knows_all, what="Sentinel's view")

    def _build(self):
        master = self._add()
        for _ in range(self.replicas):
            self._add("--replicaof", "127.0.0.1", master.port)
        Standalone.settle(self)
        config = self.folder / "sentinel.conf"
        self.sentinel = Process(["redis-server", config, "--sentinel"], self.folder / "sentinel.log")
        self.sentinel.port = free_port()
        lines = {"bind": "127.0.0.1", "port": self.sentinel.port, "dir": f'"{self.folder}"'}
        lines["sentinel monitor main"] = f"127.0.0.1 {master.port} 1"
        lines["sentinel down-after-milliseconds main"] = 3000
        lines["sentinel failover-timeout main"] = 15_000
        lines["sentinel parallel-syncs main"] = 2
        if self.secure:
            lines |= self._tls(self.sentinel.port)
            lines |= {"requirepass": SENTINEL_PASSWORD, "sentinel auth-pass main": f'"{PASSWORD}"'}
        config.write_text("".join(f"{name} {value}\n" for name, value in lines.items()))
        self.sentinel.ready = lambda: "+monitor" in self.sentinel.output()
        self._stack.callback(self.sentinel.start().kill)
        self.tell_sentinel("DEBUG", "INFO-PERIOD", 200, "PUBLISH-PERIOD", 200)
        self.settle()


class Cluster(Standalone):
    """Three masters, each with `replicas`."""

    _shards = 3

    def master_of(self, key):
        slot = key_slot(key.encode())
        ranges = self.ask(self._running()[0], "CLUSTER", "SLOTS")
        port = next(master[1] for first, last, master, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    def migrate(self, key, midway=lambda: None):
        """Moves a key's slot to another master as redis-cli would, and returns how many keys went."""
        self._await_health()  # a shard that has just restarted refuses keys for two seconds
        slot = key_slot(key.encode())
        source = self.master_of(key)
        moved = 0
        target = next(node for node in self.masters() if node is not source)
        self.ask(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        self.ask(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        login = ["AUTH", PASSWORD] if self.secure else []
        while some := self.ask(source, "CLUSTER", "GETKEYSINSLOT", slot, 3):
            self.ask(source, "MIGRATE", "127.0.0.1", target.port, "", 0, 30_000, *login, "KEYS", *some)
            if not moved:
                midway()
            moved += len(some)
        for node in dict.fromkeys([target, source, *self.masters()]):
            self.ask(node, "CLUSTER", "SETSLOT", slot, "NODE", target.id)
        return moved

    def _await_health(self):
        eventually(lambda: all(b"state:ok" in self.ask(n, "CLUSTER", "INFO") for n in self._running()))

    def _build(self):
        for _ in range(self._shards * (1 + self.replicas)):
            bus = free_port()
            tls = ["--tls-cluster", "yes"] if self.secure else []
            node = self._add("--cluster-enabled", "yes", "--cluster-port", bus, *tls)
            node.id = self.ask(node, "CLUSTER", "MYID")
            node.bus = bus
            self.ask(node, "CLUSTER", "SET-CONFIG-EPOCH", len(self.nodes))
        for i, node in enumerate(self.nodes):
            if i < self._shards:
                first, after = (16384 * n // self._shards for n in (i, i + 1))
                self.ask(node, "CLUSTER", "ADDSLOTSRANGE", first, after - 1)
            for other in self.nodes[:i]:
                self.ask(node, "CLUSTER", "MEET", "127.0.0.1", other.port, other.bus)
        self._await_health()
        for i, node in enumerate(self.nodes[self._shards :]):
            self.ask(node, "CLUSTER", "REPLICATE", self.nodes[i % self._shards].id)
        self.settle()
