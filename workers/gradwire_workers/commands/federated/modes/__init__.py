"""How contributions move the model, one mode a file."""

from gradwire_workers.commands.federated.modes.base import Mode
from gradwire_workers.federation.settings import MODE_TRAITS
from gradwire_workers.runtime.discovery import classes_by_name
from gradwire_workers.session.state import Session

_CLASSES = classes_by_name(__name__, Mode, first=("rounds", "buffered", "async", "elastic"))
_MODES = {name: kind() for name, kind in _CLASSES.items()}
MODE_TRAITS.update({name: mode.traits for name, mode in _MODES.items()})


def mode_of(session: Session) -> Mode:
    return _MODES[session.federation().mode]
