"""The modules that are slow to import, each of which loads when it is first used as `_lazy.NAME`.

A call that moves no tensor then loads no NumPy, a blocking client no asyncio, and a site that is not in a
secure session no cryptography.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_MODULES = {
    "array_bodies": "gradwire._array_bodies",
    "asyncio": "asyncio",
    "async_pool": "gradwire._transport.async_pool",
    "buffers": "gradwire.buffers",
    "codec": "gradwire.codec",
    "compression": "gradwire.compression",
    "metadata": "importlib.metadata",
    "numpy": "numpy",
    "published": "gradwire._published",
    "site_secure": "gradwire._site.secure",
    "site_state": "gradwire._site.state",
    "site_upload": "gradwire._site.upload",
}

__all__ = [
    "array_bodies",
    "async_pool",
    "asyncio",
    "buffers",
    "codec",
    "compression",
    "metadata",
    "numpy",
    "published",
    "site_secure",
    "site_state",
    "site_upload",
]

if TYPE_CHECKING:
    import asyncio
    from importlib import metadata

    import numpy

    from gradwire import _array_bodies as array_bodies
    from gradwire import _published as published
    from gradwire import buffers, codec, compression
    from gradwire._site import secure as site_secure
    from gradwire._site import state as site_state
    from gradwire._site import upload as site_upload
    from gradwire._transport import async_pool
else:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(name)
        return globals().setdefault(name, import_module(_MODULES[name]))
