"""Classes that other installed packages add through entry points."""

import logging
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import metadata
from pathlib import Path

import xxhash
from pydantic import Field, create_model

from gradwire.errors import Error, Invalid, MissingPlugin
from gradwire_workers.runtime.schema import Model, quoted, unboxed

_log = logging.getLogger("gradwire.plugins")

STAMP = "plugin"  # the setting in which a session records whose code it runs


class Plugins[T: Model]:
    """One group of entry points. It is read at first use, since a plug-in imports the modules that use it.

    `prepare(name, kind)` returns the class to use, or raises if the plug-in is unfit.
    """

    def __init__(
        self, group: str, base: type[T], built_in: Collection[str], prepare: Callable[[str, type[T]], type[T]]
    ) -> None:
        self.group = group
        self._base = base
        self._built_in = built_in
        self._prepare = prepare

    @property
    def working(self) -> dict[str, type[T]]:
        return self._loaded[0]

    @property
    def broken(self) -> dict[str, str]:
        """Why each of the others cannot be used."""
        return self._loaded[1]

    def stamp(self, name: str) -> str | None:
        kind = self.working.get(name)
        return kind.model_fields[STAMP].default if kind else None

    def find(self, name: object, stamp: object, where: str) -> type[T] | None:
        """The plug-in of this name, if any. It refuses a broken one, and a stamp that is not its own."""
        name = str(unboxed(name)).lower()
        stamp = unboxed(stamp)
        if stamp is None and name in self._built_in:
            return None
        if stamp is not None and stamp != self.stamp(name):
            here = f"has {self.stamp(name)}" if name in self.working else self._lack(name)
            raise MissingPlugin(
                f"{where}: {quoted(name)} needs the plug-in {quoted(stamp)}, and this worker {here}; "
                "install that very version beside every worker"
            )
        if name in self.broken:
            raise Invalid(f"{where}.name: {quoted(name)} cannot be used, since {self.broken[name]}")
        return self.working.get(name)

    def _lack(self, name: str) -> str:
        return f"cannot use its own, since {self.broken[name]}" if name in self.broken else "lacks it"

    @cached_property
    def _loaded(self) -> tuple[dict[str, type[T]], dict[str, str]]:
        by_name: dict[str, list[metadata.EntryPoint]] = {}
        for entry in metadata.entry_points(group=self.group):
            by_name.setdefault(entry.name, []).append(entry)
        working = {}
        broken = {}
        for name, entries in sorted(by_name.items()):
            try:
                working[name] = self._load(name, entries)
            except (Exception, SystemExit) as error:  # Importing runs any code of the package.
                packages = " and ".join(map(_package, entries))
                broken[name] = f"the plug-in {packages} failed to load ({_described(error)})"
                _log.warning("%s %r is left out, since %s", self.group, name, broken[name], exc_info=True)
        return working, broken

    def _load(self, name: str, entries: list[metadata.EntryPoint]) -> type[T]:
        if name in self._built_in:
            raise ValueError("gradwire has that name itself")
        if len(entries) > 1:
            raise ValueError("two entry points have that name")
        if name != name.lower():
            raise ValueError("its name must be in lower case")
        kind = entries[0].load()
        if not (isinstance(kind, type) and issubclass(kind, self._base)):
            raise TypeError(f"{entries[0].value} is not a subclass of {self._base.__name__}")
        stamp = f"{_package(entries[0])} {_source_digest(kind, self._base)}"
        field = Field(stamp, description="The package, its version, and a digest of the class's source.")
        return self._prepare(
            name, create_model(kind.__name__, __base__=kind, __doc__=kind.__doc__, plugin=(str, field))
        )


@contextmanager
def blamed(owner: object) -> Iterator[None]:
    """If `owner` is a plug-in, an exception becomes a refusal that names it."""
    try:
        yield
    except Error, MemoryError:
        raise
    except Exception as error:
        stamp = getattr(owner, STAMP, None)
        if stamp is None:
            raise
        _log.exception("the plug-in %s failed", stamp)
        raise Invalid(f"the plug-in {stamp} failed ({_described(error)})") from error


def _package(entry: metadata.EntryPoint) -> str:
    assert entry.dist
    return f"{entry.dist.name} {entry.dist.version}"


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:300]}"


def _source_digest(kind: type, base: type) -> str:
    """Of the files that define the class and its bases, since an editable install changes in one version."""
    digest = xxhash.xxh32()
    for module in dict.fromkeys(each.__module__ for each in kind.__mro__ if each not in base.__mro__):
        path = getattr(sys.modules[module], "__file__", None)
        if path and module.partition(".")[0] not in ("gradwire_workers", *sys.stdlib_module_names):
            digest.update(Path(path).read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()
