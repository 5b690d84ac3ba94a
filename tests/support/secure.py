"""Drives the members of one secure round by hand, so that a test can stop, drop or cheat in any phase."""

import numpy as np

from gradwire import codec
from gradwire.errors import Error
from gradwire.secure import vectors
from gradwire.secure.binding import Binding
from gradwire.secure.member import Member

PHASES = ("keys", "shares", "update", "unmask")


class OnMachine:
    def __init__(self, machine):
        self.machine = machine

    def status(self):
        return self.machine.read("status")

    def view(self, client):
        return self.machine.read("secure_view", site=client)

    def send(self, message, client, fields, **tensors):
        return self.machine.write(f"secure_{message}", fields, site=client, **tensors)


class OverHttp:
    def __init__(self, http, name):
        self.http = http
        self.url = f"/v1/sessions/{name}"

    def status(self):
        return self._answer(self.http.get(self.url))

    def view(self, client):
        return self._answer(self.http.get(f"{self.url}/secure", params={"client": client}))

    def send(self, message, client, fields, masked=None):
        url = f"{self.url}/secure/{message}"
        fields = {"client": client, **fields}
        key = {"Idempotency-Key": f"{message}-{fields['round']}"}
        if masked is None:
            return self._answer(self.http.post(url, json=fields, headers=key))
        body = codec.pack(fields, {"@masked/vector": masked["vector"]}).tobytes()
        return self._answer(
            self.http.post(url, content=body, headers=key | {"Content-Type": codec.MEDIA_TYPE})
        )

    def _answer(self, response):
        if response.is_error:
            raise Error.from_problem(response.json())
        return response.json()


class Sites:
    """`updates` gives each client's deltas and weight."""

    def __init__(self, server, updates):
        self.server = server
        self.updates = updates
        self.status = server.status()
        binding = Binding(self.status["id"], self.status["round"]["number"])
        self.address = {"session_id": binding.session_id, "round": binding.round}
        self.members = {client: Member(binding, client) for client in updates}

    def message(self, phase, client):
        """Its fields and its tensors."""
        member = self.members[client]
        if phase == "keys":
            return {
                "base_version": self.status["version"],
                "revision": self.status["revision"],
                **member.keys(),
            }, {}
        view = self.server.view(client)
        if phase == "shares":
            return {"shares": member.deal(view["members"], view["threshold"])}, {}
        if phase == "unmask":
            return member.reveal(view["survivors"], view["dropped"]), {}
        member.receive(view["shares"])
        vector = self.plain(client, member.dealers)
        member.mask(vector)
        return {}, {"masked": {"vector": vector}}

    def plain(self, client, dealers):
        deltas, weight = self.updates[client]
        shapes = {name: tensor["shape"] for name, tensor in self.status["tensors"].items()}
        return vectors.encode(shapes, {n: np.asarray(d, float) for n, d in deltas.items()}, weight, dealers)

    def send(self, phase, client, fields=None, tensors=None):
        if fields is None:
            fields, tensors = self.message(phase, client)
        return self.server.send(phase, client, self.address | fields, **(tensors or {}))

    def is_in(self, phase):
        open_round = self.server.status()["round"]
        return (open_round["number"], open_round["secure"]["phase"]) == (self.address["round"], phase)

    def run(self, *phases, without=()):
        """All who are asked send these phases' messages, until each phase ends."""
        for phase in phases:
            for client in self.members:
                if client in without or not self.is_in(phase):
                    continue
                if phase == "keys" or self.server.view(client)["is_member"]:
                    self.send(phase, client)
