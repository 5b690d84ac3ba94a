"""The state machine by itself: no Redis, no sockets and no event loop."""

import math

import msgspec
import numpy as np

from gradwire import codec
from gradwire_workers.backends import select
from gradwire_workers.commands import verbs
from gradwire_workers.commands.messages import Command
from gradwire_workers.session.arrays import Arrays, Inputs
from gradwire_workers.session.entry import Entry, apply_effects
from gradwire_workers.session.state import Session

BACKEND = select("numpy")


class Machine:
    """One session. `log` holds each write as it would be stored: its encoded entry, and its body."""

    def __init__(self, parameters, **settings):
        self.session = None
        self.arrays = Arrays(BACKEND)
        self.log = []
        self.write("create", settings, parameters=parameters)

    def decide(self, verb, fields=None, *, site=None, **tensors):
        flat = {
            codec.tagged(field, name): np.asarray(value, getattr(value, "dtype", float))
            for field, named in tensors.items()
            for name, value in named.items()
        }
        command = Command(verb, "test", client=site)
        return verbs.decide(self.session, command, codec.pack(fields or {}, flat), self.arrays)

    def write(self, verb, fields=None, **options):
        """Makes a write and any that it makes due. Returns the first one's decision."""
        request, decision = self.decide(verb, fields, **options)
        inputs = decision.derived or request.inputs
        pending = apply_effects(decision.session, decision.effects, self.arrays, inputs)
        assert all(BACKEND.run([update for _, update in pending]))
        entry = Entry.between(self.session or Session(), decision.session, decision.effects)
        self.log.append((msgspec.msgpack.encode(entry), inputs.pack().copy()))
        self.session = decision.session
        self.last = decision
        if due := verbs.due(self.session, request.now):
            self.write(due.verb)
        return decision

    def read(self, verb, *, site=None):
        request = verbs.read_request(Command(verb, "test", client=site), None, self.arrays)
        return verbs.answer(self.session, request, {}).fields

    def pass_deadline(self):
        """Makes the write that is due once the round's deadline has passed."""
        self.write(verbs.due(self.session, math.inf).verb)

    def contribute(self, client, value, **fields):
        fields = {"client": client, "base_version": self.session.version, **fields}
        return self.write("contribute", fields, parameters={"w": value})

    def replayed(self):
        """The metadata and the arrays that the log alone gives."""
        session = Session()
        arrays = Arrays(BACKEND)
        for packed, body in self.log:
            entry = msgspec.msgpack.decode(packed, type=Entry)
            session = entry.after(session)
            inputs = Inputs(BACKEND, codec.by_field(codec.decode(body)[1], entry.field))
            BACKEND.run([update for _, update in apply_effects(session, entry.effects, arrays, inputs)])
        return session, values(arrays)

    @property
    def w(self):
        return self.arrays["parameters"]["w"].tolist()


def values(arrays):
    return {field: {name: array.tolist() for name, array in arrays[field].items()} for field in arrays}
