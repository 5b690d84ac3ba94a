"""gradwire for PyTorch: an optimizer whose state lives in the service, and whole models as tensors."""

from gradwire.torch._federated import Site, federated
from gradwire.torch.models import buffers_of, frozen_of, load, tensors_of
from gradwire.torch.optimizer import Remote, remote
from gradwire.torch.server_rule import ServerRule

__all__ = [
    "Remote",
    "ServerRule",
    "Site",
    "buffers_of",
    "federated",
    "frozen_of",
    "load",
    "remote",
    "tensors_of",
]
