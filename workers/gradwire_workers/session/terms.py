"""A contribution's tensors as changes of the model. Deciding, applying and replaying read them alike."""

from collections.abc import Collection, Iterator

from gradwire.dtypes import LARGEST, DType, is_float
from gradwire_workers.federation.sums import Term
from gradwire_workers.session import precision
from gradwire_workers.session.arrays import Arrays, Inputs
from gradwire_workers.session.state import Session

KINDS = ("parameters", "deltas", "gradients")
FIELDS = (*KINDS, "buffers")


def of(
    session: Session, arrays: Arrays, inputs: Inputs, block_size: int, names: Collection[str]
) -> Iterator[tuple[str, Term]]:
    """The delta of each of `names` that is optimized, and the value of each that is a buffer."""
    wanted = set(names)
    scales = inputs.on_device("scales", session)
    for field in FIELDS:
        for name, value in inputs.on_device(field, session).items():
            if name not in wanted:
                continue
            term = Term(arrays.backend, value.reshape(-1), sign=-1.0 if field == "gradients" else 1.0)
            if name in scales:
                term.scales = scales[name]
                term.block_size = block_size
            if field == "parameters" and not session.tensors[name].buffer:
                _compare(term, arrays, name, inputs[field][name].dtype, session.tensors[name].dtype)
            yield name, term


def _compare(term: Term, arrays: Arrays, name: str, sent: DType, served: DType) -> None:
    """Gives a term the base that its client had, so that rounding is not mistaken for learning."""
    master = arrays["parameters"][name].reshape(-1)
    term.base = master
    if is_float(sent) and sent.itemsize < master.dtype.itemsize:
        # Beyond the narrow dtype's range the base would round to infinity.
        base = master.clip(-LARGEST[sent], LARGEST[sent]) if LARGEST[sent] < LARGEST[served] else master
        term.base = precision.rounded_to(arrays.backend, base, sent)
    elif served != master.dtype:
        # This client may have read the master or its rounding. An element that it left alone shows which.
        term.value = precision.keep_master_where_unchanged(arrays.backend, master, term.value, [served])
