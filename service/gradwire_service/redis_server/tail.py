"""The end of Redis's append-only file, after a power cut or a full disk.

Redis syncs a write before it answers. So a write that is cut off was never acknowledged, and can go.
"""

import mmap
import os
import re
from pathlib import Path

_BLOCK_BYTES = 1 << 20
_END_OF_TRANSACTION = b"*1\r\n$4\r\nEXEC\r\n"
_length = re.compile(rb"[*$](\d{1,18})\r\n").match
_LONGEST_LENGTH_BYTES = 21


def last_file(files: Path) -> Path | None:
    """The file that Redis was appending to, by its manifest."""
    manifest = files / "appendonly.aof.manifest"
    if not manifest.exists():
        return None
    names = re.findall(r"^file (\S+) .*type i", manifest.read_text(errors="replace"), re.M)
    return files / names[-1] if names and (files / names[-1]).exists() else None


def cut_zeros(path: Path) -> int:
    """Cuts off the zeros that a file system leaves where a write did not land. Returns their number."""
    size = path.stat().st_size
    end = size
    with path.open("rb") as file:
        while end:
            start = max(0, end - _BLOCK_BYTES)
            end = start + len(os.pread(file.fileno(), end - start, start).rstrip(b"\0"))
            if end > start:
                break
    if end < size:
        os.truncate(path, end)
    return size - end


def cut_unfinished_write(path: Path) -> int:
    """Cuts off a last write that is not whole, and returns its bytes. It cuts nothing if more follows it.

    Redis can cut the file itself, but after one damaged length it would cut all the later writes too.
    """
    size = path.stat().st_size
    if not size:
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        whole = _whole_writes(text)
        if whole is None or text.find(_END_OF_TRANSACTION, whole) >= 0:
            return 0
    os.truncate(path, whole)
    return size - whole


def _whole_writes(text: mmap.mmap) -> int | None:
    """Where the last whole command or transaction ends, or None if the file is not made of commands."""
    at = 0
    whole = 0
    arguments_left = 0
    in_transaction = False
    is_name = False
    while found := _length(text, at):
        at = found.end()
        if not arguments_left:
            arguments_left = int(found[1])
            is_name = True
            continue
        end = at + int(found[1])
        if end + 2 > len(text):
            return whole
        if is_name and text[at:end] in (b"MULTI", b"EXEC"):
            in_transaction = text[at:end] == b"MULTI"
        at = end + 2
        is_name = False
        arguments_left -= 1
        if not arguments_left and not in_transaction:
            whole = at
    return whole if len(text) - at < _LONGEST_LENGTH_BYTES else None
