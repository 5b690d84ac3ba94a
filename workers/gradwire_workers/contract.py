"""The types of the facade: what the service needs in order to build commands and to describe them."""

from gradwire_workers.commands.messages import Command, IfExists, Reply, TensorLimits
from gradwire_workers.commands.requests import Averaged, Fork, LabelName, Version
from gradwire_workers.commands.verbs import VERBS, Verb
from gradwire_workers.federation.clients import ClientName
from gradwire_workers.rules import catalog, schedule_catalog
from gradwire_workers.runtime.schema import Count
from gradwire_workers.session.settings import FloatName
from gradwire_workers.store.blobs.payload import Payload

__all__ = [
    "VERBS",
    "Averaged",
    "ClientName",
    "Command",
    "Count",
    "FloatName",
    "Fork",
    "IfExists",
    "LabelName",
    "Payload",
    "Reply",
    "TensorLimits",
    "Verb",
    "Version",
    "catalog",
    "schedule_catalog",
]
