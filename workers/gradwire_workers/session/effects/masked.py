"""What a secure round does to the arrays: it keeps one running sum of masked vectors."""

import msgspec

from gradwire_workers.session.arrays import Arrays, Inputs, Pending
from gradwire_workers.session.state import Session

# The name of a site's tensor in the field `masked`, and of the sum in the field `round`.
VECTOR = "vector"


class AddMasked(msgspec.Struct, tag="add_masked"):
    """Adds modulo 2^64."""

    def apply(self, session: Session, arrays: Arrays, inputs: Inputs) -> Pending:
        given = inputs["masked"][VECTOR]
        (vector,) = arrays.backend.upload([given], [given.dtype])
        if VECTOR in arrays["round"]:
            arrays["round"][VECTOR] += vector
        else:
            arrays["round"][VECTOR] = vector.copy()
        return []
