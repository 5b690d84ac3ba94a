"""A backup of one session: a safetensors file with its arrays, its metadata and its rows in Redis."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace
from pydantic import Field, model_validator

from gradwire import codec
from gradwire.dtypes import Tensor
from gradwire.errors import Invalid, TooLarge
from gradwire_workers.commands import lifecycle, parameters
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import budget, clock, quorum
from gradwire_workers.commands.footprint import footprint
from gradwire_workers.runtime.schema import Model
from gradwire_workers.session import kept
from gradwire_workers.session.arrays import FIELDS, Arrays
from gradwire_workers.session.effects.step import Assign
from gradwire_workers.session.entry import Entry
from gradwire_workers.session.participants import decoded
from gradwire_workers.session.state import FORMAT, Session

RECORDS = "records"  # The field whose uint8 tensors hold MessagePack: `session`, `rows` and `checksum`.
# The field that holds each kept version N as a snapshot: the uint8 tensors `N/entry` and `N/body`.
VERSIONS = "versions"


class Backup(Model):
    """The metadata of a backup. All else is in its tensors."""

    backup: Literal[2] = Field(description="Its format.")

    @model_validator(mode="before")
    @classmethod
    def _is_backup(cls, given: Any) -> Any:
        if "backup" not in given:
            raise ValueError("this file is not a backup; a checkpoint is PUT to /checkpoint")
        if isinstance(given["backup"], int) and given["backup"] > FORMAT:
            raise ValueError(f"this backup has format {given['backup']}, which needs a newer gradwire")
        return given


class Choice(Model):
    labelled_only: bool = False
    most_bytes: int = 1 << 62


def leaves_out_round(session: Session) -> bool:
    """A private round holds updates with no noise on them, and a secure one is bound to the session's id."""
    return session.is_round_open and bool(session.federation().privacy or session.federation().secure)


def chosen_part(session: Session, choice: Choice) -> Session:
    """The session as its backup is to hold it. It raises if that would be too large to restore."""
    if choice.labelled_only:
        session = kept.from_now_on(session)
    count = len(kept.older(session))
    size = (count + 1) * footprint(session)
    if count and size > choice.most_bytes:
        raise TooLarge(
            f"with its {count} kept version(s), the backup takes {size} bytes, past the limit of "
            f"{choice.most_bytes} (--max-body); back up only those with a label, or keep fewer"
        )
    return session


def export(
    session: Session, arrays: Arrays, rows: bytes, versions: Mapping[int, tuple[Entry, Tensor]]
) -> Tensor:
    chosen = {field: arrays[field] for field in arrays}
    if leaves_out_round(session):
        session = session.with_empty_round(session.round.number)
        chosen.pop("round", None)
    if quorum.is_secret(session):  # One draw must not serve two rounds.
        session = replace(session, draw=None)
    records = {"session": msgspec.msgpack.encode(session, enc_hook=dict), "rows": rows, "checksum": bytes(16)}
    on_host = {
        codec.tagged(RECORDS, name): np.frombuffer(packed, np.uint8) for name, packed in records.items()
    }
    for version, (entry, snapshot) in versions.items():
        packed = msgspec.msgpack.encode(entry)
        on_host[codec.tagged(VERSIONS, f"{version}/entry")] = np.frombuffer(packed, np.uint8)
        on_host[codec.tagged(VERSIONS, f"{version}/body")] = snapshot
    body, views = arrays.export({"backup": FORMAT}, chosen, on_host=on_host)
    by_field = codec.by_field(views, "parameters")
    by_field[RECORDS]["checksum"].data[:] = _checksum(by_field)
    return body


def restore(existing: Session | None, request: Request[Backup]) -> Decision:
    records = request.inputs[RECORDS]
    is_complete = records.keys() == {"session", "rows", "checksum"}
    if not is_complete or records["checksum"].tobytes() != _checksum(request.inputs.tensors):
        raise Invalid("this backup is damaged: it fails its checksum")
    saved = msgspec.msgpack.decode(records["session"].data, type=Session, dec_hook=decoded)
    session = replace(saved, id=lifecycle.begin(saved.policy, request.now).id)
    if existing and existing.id and request.command.if_exists == "replace":
        session = budget.carried_over(existing, session)
    session = parameters.accept(session, request, add=False)
    decision = Decision(session, [Assign(field) for field in FIELDS if request.inputs[field]], status=201)
    decision.backed_up_rows = records["rows"].tobytes()
    versions = request.inputs.tensors.pop(VERSIONS, {})
    request.inputs.altered |= bool(versions)  # Each is stored by itself, and so not in the log too.
    for version in kept.older(session):
        entry = msgspec.msgpack.decode(versions[f"{version}/entry"].data, type=Entry)
        decision.backed_up_versions.append((entry, versions[f"{version}/body"]))
    decision.deadline = clock.next_look_at(session, request.now)
    if existing and request.command.if_exists == "keep":
        return Decision(existing)
    return lifecycle.apply_if_exists(existing, request, decision, saved.policy.settings)


def _checksum(by_field: Mapping[str, Mapping[str, Tensor]]) -> bytes:
    """Of every tensor's name, dtype, shape and bytes, but the checksum's own."""
    checksum = xxhash.xxh3_128()
    for field in sorted(by_field):
        for name, tensor in sorted(by_field[field].items()):
            if (field, name) != (RECORDS, "checksum"):
                checksum.update(repr((field, name, tensor.dtype.name, tensor.shape)).encode())
                checksum.update(tensor.reshape(-1).view(np.uint8).data)
    return checksum.digest()
