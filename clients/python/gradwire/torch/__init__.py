"""gradwire for PyTorch: an optimizer whose state lives in the service, and whole models as tensors."""

from gradwire.torch.models import buffers_of, load, tensors_of

__all__ = ["buffers_of", "load", "tensors_of"]
