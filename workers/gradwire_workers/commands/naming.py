"""Gives a request's tensors the names that the session knows them by."""

from typing import Any

from gradwire import spelling
from gradwire_workers.commands.decision import Request
from gradwire_workers.session.state import Session

_BY_TENSOR = ("parameters", "gradients", "deltas", "buffers", "rows", "scales")


def respell(session: Session | None, request: Request[Any]) -> None:
    """With no session, or one that has no tensors yet, it only drops the second names of tied weights."""
    inputs = request.inputs
    for field in _BY_TENSOR:
        given = inputs[field]
        if not given or (session and given.keys() <= session.tensors.keys()):
            continue
        tied = vars(request.fields).get("tied", {})
        if session:
            tied = session.policy.settings.tied | tied
        known = session.tensors.keys() if session and session.tensors else given.keys() - tied.keys()
        if vars(request.fields).get("add"):  # A new tensor's name may resemble a known one's.
            known = known | (given.keys() - tied.keys())
        respelled = spelling.respelled(given, spelling.speller(known, tied))
        if respelled.keys() != given.keys():
            inputs.tensors[field] = respelled
            inputs.altered = True
