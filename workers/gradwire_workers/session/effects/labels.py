"""The `labels` field of the arrays holds, for each label with an `extra`, the body that it came in."""

import msgspec

from gradwire_workers.session.arrays import Arrays, Inputs, Pending
from gradwire_workers.session.state import Session


class KeepExtra(msgspec.Struct, tag="keep_extra"):
    label: str

    def apply(self, session: Session, arrays: Arrays, inputs: Inputs) -> Pending:
        assert inputs.source is not None
        (uploaded,) = arrays.backend.upload([inputs.source], [inputs.source.dtype])
        arrays["labels"][self.label] = uploaded.copy()
        return []


class DropExtras(msgspec.Struct, tag="drop_extras"):
    labels: list[str]

    def apply(self, session: Session, arrays: Arrays, inputs: Inputs) -> Pending:
        for label in self.labels:
            del arrays["labels"][label]
        return []
