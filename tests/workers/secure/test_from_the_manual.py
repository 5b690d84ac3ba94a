"""A site written from docs/secure.md and the OpenAPI file alone, in rounds beside the SDK's sites.

It must import nothing of the SDK's protocol, so that it fails when the manual and the code part ways.
"""

import hashlib
import json
import secrets
import uuid
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

PRIME = 2**256 + 297
SCALE = 2**33
SHARE_BYTES = 33
NONCE_BYTES = 12
ROUNDS = 2
PATIENCE_S = 20

# In UTF-16, unlike in code points, the emoji sorts before the full-width letter.
EMOJI = "\U0001f3e5"
FULL_WIDTH = "\uff21"
WEIGHTS = {"Zürich": 3, "alpha": 40, "東京": 0.5, FULL_WIDTH: 1200, EMOJI: 7}
BY_HAND = {"Zürich", EMOJI}
MODEL = {"层": np.arange(6.0).reshape(2, 3), "bias": np.array([1.0, -1.0]), "Scale": np.array([0.5])}


def text(data):
    return b64encode(data).decode()


def public(secret):
    return text(X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw())


def agree(secret, their_key):
    theirs = X25519PublicKey.from_public_bytes(b64decode(their_key))
    return X25519PrivateKey.from_private_bytes(secret).exchange(theirs)


def stream(key, words):
    encryptor = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(encryptor.update(bytes(8 * words)), "<u8")


def split(secret, threshold, members):
    coefficients = [int.from_bytes(secret, "big")]
    coefficients += [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    shares = {}
    for x, member in enumerate(sorted(members), start=1):
        value = sum(coefficient * x**power for power, coefficient in enumerate(coefficients))
        shares[member] = (value % PRIME).to_bytes(SHARE_BYTES, "big")
    return shares


class Site:
    """One site in one round. Its public methods are the manual's steps, in order."""

    def __init__(self, http, session, name):
        self.http = http
        self.path = f"/v1/sessions/{session}"
        self.name = name
        self.cipher_secret = secrets.token_bytes(32)
        self.mask_secret = secrets.token_bytes(32)
        self.seed = secrets.token_bytes(32)

    def send_keys(self, number):
        status = self._get("")
        while status["round"]["number"] < number:
            status = self._get("", turn=status["turn"])
        assert status["round"]["secure"]["phase"] == "keys"
        read = self._get("/parameters")
        self.base = {name: np.array(value) for name, value in read["parameters"].items()}
        self.envelope = {"session_id": status["id"], "round": status["round"]["number"], "client": self.name}
        self.keys = {
            "cipher_key": public(self.cipher_secret),
            "mask_key": public(self.mask_secret),
            "seed_digest": self._digest(self.seed, "seed", self.name),
        }
        self._post("keys", **self.keys, base_version=read["version"], revision=status["revision"])

    def send_shares(self):
        view = self._wait_for("shares")
        self.members = view["members"]
        self.threshold = view["threshold"]
        assert self.members[self.name] == self.keys
        distinct = {keys[kind] for keys in self.members.values() for kind in ("cipher_key", "mask_key")}
        assert len(distinct) == 2 * len(self.members)
        assert self.threshold >= 3
        assert self.threshold > len(self.members) / 2
        seed_shares = split(self.seed, self.threshold, self.members)
        key_shares = split(self.mask_secret, self.threshold, self.members)
        shares = {}
        for member in self.members:
            nonce = secrets.token_bytes(NONCE_BYTES)
            cipher = self._cipher(member, self.name, member)
            sealed = cipher.encrypt(nonce, seed_shares[member] + key_shares[member], None)
            digests = self._share_digests(seed_shares[member], key_shares[member], self.name, member)
            shares[member] = {"ciphertext": text(nonce + sealed), **digests}
        self._post("shares", shares=shares)

    def open_shares(self):
        view = self._wait_for("update")
        assert len(view["shares"]) >= self.threshold
        self.seed_shares = {}
        self.key_shares = {}
        for dealer, dealt in view["shares"].items():
            sealed = b64decode(dealt.pop("ciphertext"))
            cipher = self._cipher(dealer, dealer, self.name)
            opened = cipher.decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], None)
            seed_share = opened[:SHARE_BYTES]
            key_share = opened[SHARE_BYTES:]
            assert dealt == self._share_digests(seed_share, key_share, dealer, self.name)
            self.seed_shares[dealer] = text(seed_share)
            self.key_shares[dealer] = text(key_share)

    def send_update(self, trained, weight):
        parts = [weight * (trained[name] - self.base[name]).ravel() * SCALE for name in sorted(self.base)]
        parts.append([weight * SCALE, 1])
        vector = np.rint(np.concatenate(parts)).astype(np.int64).view(np.uint64)
        vector += stream(self._key(self.seed, "own mask", self.name), len(vector))
        for dealer in self.seed_shares.keys() - {self.name}:
            secret = agree(self.mask_secret, self.members[dealer]["mask_key"])
            mask = stream(self._key(secret, "pair mask", *sorted([self.name, dealer])), len(vector))
            if self.name < dealer:
                vector += mask
            else:
                vector -= mask
        body = safetensors.numpy.save({"@masked/vector": vector}, {"gradwire": json.dumps(self.envelope)})
        self._send("update", body, "application/vnd.safetensors")

    def unmask(self):
        view = self._wait_for("unmask")
        assert sorted(view["survivors"] + view["dropped"]) == sorted(self.seed_shares)
        assert self.name in view["survivors"]
        assert len(view["survivors"]) >= self.threshold
        seed_shares = {survivor: self.seed_shares[survivor] for survivor in view["survivors"]}
        key_shares = {dealer: self.key_shares[dealer] for dealer in view["dropped"]}
        self._post("unmask", seed_shares=seed_shares, key_shares=key_shares)

    def leave(self):
        self._post("leave")

    def _context(self, purpose, *names):
        texts = ["gradwire secure 1", self.envelope["session_id"], str(self.envelope["round"])]
        parts = [part.encode() for part in [*texts, purpose, *names]]
        return b"".join(len(part).to_bytes(4, "big") + part for part in parts)

    def _key(self, secret, purpose, *names):
        return HKDF(SHA256(), 32, salt=None, info=self._context(purpose, *names)).derive(secret)

    def _digest(self, secret, purpose, *names):
        return text(hashlib.sha256(self._context(purpose, *names) + secret).digest())

    def _share_digests(self, seed_share, key_share, dealer, holder):
        return {
            "seed_share_digest": self._digest(seed_share, "seed share", dealer, holder),
            "key_share_digest": self._digest(key_share, "key share", dealer, holder),
        }

    def _cipher(self, other, dealer, holder):
        secret = agree(self.cipher_secret, self.members[other]["cipher_key"])
        return AESGCM(self._key(secret, "cipher", dealer, holder))

    def _get(self, route, **query):
        return self.http.get(self.path + route, params=query).raise_for_status().json()

    def _post(self, route, **fields):
        self._send(route, json.dumps(self.envelope | fields), "application/json")

    def _send(self, route, body, content_type):
        headers = {"Content-Type": content_type, "Idempotency-Key": uuid.uuid4().hex}
        reply = self.http.post(f"{self.path}/secure/{route}", content=body, headers=headers)
        assert reply.status_code == 200, reply.text
        self.turn = reply.json()["turn"]

    def _wait_for(self, phase):
        """The view in that phase."""
        while True:
            view = self._get("/secure", client=self.name, turn=self.turn)
            self.turn = view["turn"]
            assert view["round"] == self.envelope["round"]
            if view["phase"] == phase:
                assert view["is_member"]
                return view


def changes(site, number):
    random = np.random.default_rng([number, *site.encode()])
    return {name: random.normal(size=value.shape) for name, value in MODEL.items()}


def train(base, site, number):
    return {name: base[name] + change for name, change in changes(site, number).items()}


def take_part_by_hand(http, session, name, drops_out):
    first = http.get(f"/v1/sessions/{session.name}").json()["round"]["number"]
    for number in range(ROUNDS):
        site = Site(http, session.name, name)
        site.send_keys(first + number)
        site.send_shares()
        site.open_shares()
        if drops_out:
            site.leave()
        else:
            site.send_update(train(site.base, name, number), WEIGHTS[name])
            site.unmask()


def take_part_by_sdk(http, session, name, drops_out):
    rounds = session.rounds(name, secure=True, until_version=ROUNDS, timeout_s=PATIENCE_S)
    for number, round in enumerate(rounds):
        if not drops_out:
            round.submit(train(round.parameters, name, number), weight=WEIGHTS[name])


# With one dropout the threshold is everyone else, so each survivor's shares are needed.
@pytest.mark.parametrize("dropout", [EMOJI, "東京"], ids=["by hand", "sdk"])
def test_a_site_written_from_the_manual_takes_part(client, http, name, dropout):
    federation = {"quorum": len(WEIGHTS), "deadline_s": PATIENCE_S, "secure": {"phase_s": PATIENCE_S}}
    session = client.create(name, parameters=MODEL, federation=federation)

    with ThreadPoolExecutor(len(WEIGHTS)) as pool:
        running = []
        for site in WEIGHTS:
            take_part = take_part_by_hand if site in BY_HAND else take_part_by_sdk
            running.append(pool.submit(take_part, http, session, site, site == dropout))
        for future in running:
            future.result()

    survivors = [site for site in WEIGHTS if site != dropout]
    weights = [WEIGHTS[site] for site in survivors]
    result = session.parameters()
    for tensor, expected in MODEL.items():
        for number in range(ROUNDS):
            deltas = [changes(site, number)[tensor] for site in survivors]
            expected = expected + np.average(deltas, axis=0, weights=weights)
        np.testing.assert_allclose(result[tensor], expected, rtol=0, atol=1e-9)
