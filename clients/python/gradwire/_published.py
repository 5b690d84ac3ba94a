"""A model as it is published: a folder with safetensors files, perhaps their index, and its configuration."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gradwire import codec
from gradwire.dtypes import Tensor
from gradwire.errors import Error, Invalid

_INDEX = ".index.json"
_CONFIGURATION = ("config.json", "generation_config.json", "adapter_config.json")
_MAIN = ("model.safetensors.index.json", "model.safetensors", "adapter_model.safetensors")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def is_whole_model(path: str | os.PathLike[str]) -> bool:
    """Whether it is more than one file."""
    return os.path.isdir(path) or os.fspath(path).endswith(_INDEX)


def read(paths: Sequence[Path]) -> dict[str, Tensor]:
    """The tensors of folders, indexes or files. They stay on disk until they are sent."""
    tensors: dict[str, Tensor] = {}
    sources: dict[str, Path] = {}
    for path in dict.fromkeys(_weights_in(path) if path.is_dir() else path for path in paths):
        for name, tensor in (_read_shards(path) if path.name.endswith(_INDEX) else _read_file(path)).items():
            if name in tensors:
                raise Invalid(f"{sources[name]} and {path} both hold the tensor {name!r}")
            tensors[name] = tensor
            sources[name] = path
    return tensors


def _weights_in(folder: Path) -> Path:
    found = [folder / name for name in _MAIN if (folder / name).is_file()][:1]
    found = found or sorted(folder.glob(f"*.safetensors{_INDEX}")) or sorted(folder.glob("*.safetensors"))
    if not found:
        raise Invalid(f"{folder} has no safetensors file; a pickle, such as pytorch_model.bin, is not read")
    if len(found) > 1:
        raise Invalid(
            f"{folder} has {found[0].name}, {found[1].name} and no one index; name the files to use"
        )
    return found[0]


def _read_shards(index: Path) -> dict[str, Tensor]:
    try:
        places = msgspec.json.decode(index.read_bytes(), type=_Index).weight_map
    except msgspec.DecodeError as error:
        raise Invalid(f"{index}: {error}") from None
    shards = {}
    for file in dict.fromkeys(places.values()):
        if Path(file).name != file or not (index.parent / file).is_file():
            raise Invalid(f"{index} names the shard {file!r}, which is not in its folder")
        shards[file] = _read_file(index.parent / file)
    if lacking := [name for name, file in places.items() if name not in shards[file]]:
        raise Invalid(f"{index} puts {lacking[0]!r} in {places[lacking[0]]}, which does not hold it")
    return {name: shards[file][name] for name, file in places.items()}


def _read_file(path: Path) -> dict[str, Tensor]:
    try:
        body = np.memmap(path, mode="r") if path.stat().st_size else np.empty(0, np.uint8)
        tensors = codec.decode(body)[1]
    except Error as error:
        raise Invalid(f"{path}: {error.detail.replace('the body', 'it')}") from None
    if any(name.startswith("@") for name in tensors):
        raise Invalid(f"{path} is a checkpoint, with an optimizer's state; use `gradwire import`")
    return tensors


def with_files(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """The settings, with a whole model's configuration in `metadata.files`."""
    folder = path if path.is_dir() else path.parent
    names = [name for name in _CONFIGURATION if is_whole_model(path) and (folder / name).is_file()]
    files = {name: (folder / name).read_text(encoding="utf-8") for name in names}
    return (
        settings | {"metadata": {"files": files, **(settings.get("metadata") or {})}} if files else settings
    )


def files_in(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    files = (metadata or {}).get("files")
    return {name: files[name] for name in _CONFIGURATION if isinstance(files, dict) and name in files}


def weights_path(folder: str | os.PathLike[str], files: Mapping[str, Any]) -> Path:
    return Path(
        folder, "adapter_model.safetensors" if "adapter_config.json" in files else "model.safetensors"
    )


def write_files(folder: str | os.PathLike[str], files: Mapping[str, Any]) -> None:
    for name, content in files.items():
        Path(folder, name).write_text(
            content if isinstance(content, str) else json.dumps(content), encoding="utf-8"
        )
