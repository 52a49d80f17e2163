"""Change the device's name in the archives of TorchScript and torch.export.

Their writers put it in pickles, code and JSON, and their readers have no hook for it. Both names
have four letters, so no offset inside a member moves. The user's own files and strings stay.
"""

import io
import pickletools
import re
import shutil
import zipfile
from typing import IO, Any

MAX_MEMBER_BYTES = 1 << 30  # A larger one is copied as it is.
_DESCRIPTIONS = re.compile(
    r"[^/]+/(\w+\.pkl|code/.+\.py|(models|data)/.+\.json|data/sample_inputs/.+\.pt)"
)
_MEMO = ("BINPUT", "LONG_BINPUT", "MARK")
_STRING_HEADER_BYTES = 5  # Of BINUNICODE.


def _in_pickle(data: bytes, old: bytes, new: bytes) -> bytes:
    """A name is either the argument of torch.device, or a storage's location."""
    steps = [(op.name, value, at) for op, value, at in pickletools.genops(data)]
    steps = [step for step in steps if step[0] not in _MEMO]
    changed = bytearray(data)
    for nth, (kind, value, at) in enumerate(steps):
        if kind != "BINUNICODE" or str(value).partition(":")[0] != old.decode():
            continue
        later = [step[0] for step in steps[nth + 2 : nth + 4]]
        if steps[nth - 1][1] == "torch device" or later == ["TUPLE", "BINPERSID"]:
            start = (at or 0) + _STRING_HEADER_BYTES
            changed[start : start + len(old)] = new
    return bytes(changed)


def _in_member(name: str, data: bytes, old: bytes, new: bytes) -> bytes:
    if name.endswith(".pt"):
        return renamed(data, old, new)
    if old not in data:
        return data
    if name.endswith(".pkl"):
        return _in_pickle(data, old, new)
    if name.endswith(".py"):
        return re.sub(rb'(?<=torch\.device\(")%b(?=(:\d+)?"\))' % old, new, data)
    return re.sub(rb'(?<="type": ")%b(?=", "index")' % old, new, data)


def _changes(archive: zipfile.ZipFile, old: bytes, new: bytes) -> dict[str, bytes]:
    changes = {}
    for member in archive.infolist():
        if _DESCRIPTIONS.fullmatch(member.filename) and member.file_size <= MAX_MEMBER_BYTES:
            data = archive.read(member)
            if (changed := _in_member(member.filename, data, old, new)) != data:
                changes[member.filename] = changed
    return changes


def names(file: Any, device: bytes) -> bool:
    """Whether this is an archive that names the device. A file object keeps its position."""
    position = file.tell() if isinstance(file, io.IOBase) else None
    try:
        with zipfile.ZipFile(file) as archive:
            return bool(_changes(archive, device, device.upper()))
    except (zipfile.BadZipFile, OSError):  # PyTorch's reader has the error for it.
        return False
    finally:
        if position is not None:
            file.seek(position)


def rename(source: Any, target: IO[bytes], old: bytes, new: bytes) -> None:
    with zipfile.ZipFile(source) as archive, zipfile.ZipFile(target, "w") as copy:
        changes = _changes(archive, old, new)
        for member in archive.infolist():
            twin = zipfile.ZipInfo(member.filename)
            twin.compress_type, twin.file_size = member.compress_type, member.file_size
            if member.filename in changes:
                copy.writestr(twin, changes[member.filename])
                continue
            with archive.open(member) as reader, copy.open(twin, "w") as writer:
                shutil.copyfileobj(reader, writer, 1 << 20)


def renamed(data: bytes, old: bytes, new: bytes) -> bytes:
    if not names(io.BytesIO(data), old):
        return data
    target = io.BytesIO()
    rename(io.BytesIO(data), target, old, new)
    return target.getvalue()
