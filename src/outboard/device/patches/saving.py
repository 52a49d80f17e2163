"""Keep files readable on machines that have no outboard, and whole when a save fails.

Tensors need nothing: they are saved through their storages, and `map_location` moves them. But a
saved `torch.device("rgpu")` would fail to load whatever `map_location` says, so it is saved as
`cuda`. Copying a device, or pickling it for a worker, keeps it as it is.
"""

import contextlib
import contextvars
import copyreg
import functools
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

import torch

from outboard.device.api.devices import translated
from outboard.device.core import core
from outboard.device.interrupts import interrupts_held
from outboard.device.patches import archives
from outboard.imports import when_imported
from outboard.pytorch import patching

_EXPORT = "torch.export.pt2_archive._package"
_SCRIPT_WRITERS = (  # To a path, and to a buffer.
    ("ScriptModule.save", "ScriptModule.save_to_buffer"),
    ("ScriptModule._save_for_mobile", "ScriptModule._save_to_buffer_for_mobile"),
    ("ScriptFunction.save", "ScriptFunction.save_to_buffer"),
)

Deliver = Callable[[IO[bytes], IO[bytes]], None]


_is_saving = contextvars.ContextVar("is_saving", default=False)


def _noting_the_save(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def saving(*arguments: Any, **keywords: Any) -> Any:
        before = _is_saving.set(True)
        try:
            return save(*arguments, **keywords)
        finally:
            _is_saving.reset(before)

    return saving


def _reduce_device(device: torch.device) -> str | tuple[Any, ...]:
    if device.type == "rgpu" and _is_saving.get():
        device = torch.device("cuda", device.index)
    return device.__reduce__()


def _reduce_generator(generator: torch.Generator) -> str | tuple[Any, ...]:
    """PyTorch's own also asks for the offset, which is in the state, and which a CPU lacks."""
    if generator.device.type != "rgpu":
        return generator.__reduce__()
    state = generator.initial_seed(), None, generator.get_state()
    return torch.Generator, (generator.device,), state


def _nameless_file(target: Any) -> IO[bytes]:
    """Beside the target if it can be, since the system's own folder may be small."""
    with contextlib.suppress(OSError):
        if os.path.isfile(target) or not os.path.exists(target):
            return tempfile.TemporaryFile(dir=os.path.dirname(os.path.abspath(target)))
    return tempfile.TemporaryFile()


@contextlib.contextmanager
def _spooled(path: Any, deliver: Deliver = shutil.copyfileobj) -> Iterator[str]:
    """Yield another path to write. Only if that succeeds is this one opened.

    It is written through, and not replaced, so links and modes stay. The spool has no name, so a
    killed program leaves nothing large. The link to it has the target's, which an archive keeps.
    """
    with _nameless_file(path) as spool, tempfile.TemporaryDirectory() as folder:
        link = os.path.join(folder, os.path.basename(path))
        os.symlink(f"/dev/fd/{spool.fileno()}", link)
        yield link
        spool.seek(0)
        with interrupts_held(), open(path, "wb") as target:
            deliver(spool, target)


def _as_cudas(source: IO[bytes], target: IO[bytes]) -> None:
    if archives.names(source, b"rgpu"):
        archives.rename(source, target, b"rgpu", b"cuda")
    else:
        shutil.copyfileobj(source, target)


def _needs_spool(file: Any) -> bool:
    """For a path that cannot be written, PyTorch has the error."""
    return (
        core.has_ever_connected()
        and isinstance(file, str | os.PathLike)
        and os.path.isdir(os.path.dirname(os.path.abspath(file)))
        and not os.path.isdir(file)
    )


def _spooled_if_needed(path: Any) -> contextlib.AbstractContextManager[Any]:
    return _spooled(path, _as_cudas) if _needs_spool(path) else contextlib.nullcontext(path)


def _spool_torch_save() -> None:
    """A tensor can fail to arrive, and the path may hold the last good checkpoint."""
    open_archive = patching.original("torch.serialization:_open_zipfile_writer")
    open_file = patching.original("torch.serialization:_open_file_like")

    @contextlib.contextmanager
    def spooled(opener: Any, path: Any, *mode: str) -> Iterator[Any]:
        with _spooled(path) as spool, opener(spool, *mode) as writer:
            yield writer

    def open_archive_safely(file: Any) -> Any:
        return spooled(open_archive, file) if _needs_spool(file) else open_archive(file)

    def open_file_safely(file: Any, mode: str) -> Any:
        is_spooled = "w" in mode and _needs_spool(file)
        return spooled(open_file, file, mode) if is_spooled else open_file(file, mode)

    patching.put("torch.serialization:_open_zipfile_writer", open_archive_safely)
    patching.put("torch.serialization:_open_file_like", open_file_safely)


def _portable_script_writers(to_path: str, to_buffer: str) -> None:
    write_path, write_buffer = patching.original(to_path), patching.original(to_buffer)

    def save_to_buffer(self: Any, *arguments: Any, **keywords: Any) -> bytes:
        data: bytes = write_buffer(self, *arguments, **keywords)
        return archives.renamed(data, b"rgpu", b"cuda") if core.has_ever_connected() else data

    def save(self: Any, filename: Any, *arguments: Any, **keywords: Any) -> None:
        with _spooled_if_needed(filename) as path:
            write_path(self, path, *arguments, **keywords)

    patching.put(to_path, save)
    patching.put(to_buffer, save_to_buffer)


def _loads_cudas_files(onto: torch.device | None = None) -> bool:
    """With no GPU of this machine's own, or under the alias, ours is the one that they mean."""
    return not torch.cuda.is_available() or (onto is not None and onto.type == "rgpu")


def _cover_torchscript() -> None:
    for to_path, to_buffer in _SCRIPT_WRITERS:
        _portable_script_writers(f"torch._C:{to_path}", f"torch._C:{to_buffer}")
    from_path = patching.original("torch._C:import_ir_module")
    from_buffer = patching.original("torch._C:import_ir_module_from_buffer")

    def load_buffer(unit: Any, data: bytes, onto: torch.device | None, *rest: Any) -> Any:
        ours = archives.renamed(data, b"cuda", b"rgpu") if _loads_cudas_files(onto) else data
        return from_buffer(unit, ours, onto, *rest)

    def load_path(unit: Any, path: str, onto: torch.device | None, *rest: Any) -> Any:
        with open(path, "rb") as file:
            if _loads_cudas_files(onto) and archives.names(file, b"cuda"):
                file.seek(0)
                return load_buffer(unit, file.read(), onto, *rest)
        return from_path(unit, path, onto, *rest)

    patching.put("torch._C:import_ir_module", load_path)
    patching.put("torch._C:import_ir_module_from_buffer", load_buffer)
    patching.wrap(
        "torch.jit._serialization:validate_map_location",
        lambda check: lambda map_location=None: check(translated(map_location)),
    )


def _cover_export() -> None:
    write = patching.original(f"{_EXPORT}:package_pt2")
    read = patching.original(f"{_EXPORT}:load_pt2")

    @functools.wraps(write)
    def package_pt2(f: Any, **keywords: Any) -> Any:
        if isinstance(f, io.IOBase) and core.has_ever_connected():
            with tempfile.TemporaryFile() as spool:
                write(spool, **keywords)
                spool.seek(0)
                _as_cudas(spool, cast(IO[bytes], f))
            f.seek(0)
        else:
            with _spooled_if_needed(f) as path:
                write(path, **keywords)
        return f

    @functools.wraps(read)
    def load_pt2(f: Any, **keywords: Any) -> Any:
        if not (_loads_cudas_files() and archives.names(f, b"cuda")):
            return read(f, **keywords)
        with tempfile.TemporaryFile() as spool:
            archives.rename(f, spool, b"cuda", b"rgpu")
            spool.seek(0)
            return read(spool, **keywords)

    patching.put(f"{_EXPORT}:package_pt2", package_pt2)
    patching.put(f"{_EXPORT}:load_pt2", load_pt2)


def install() -> None:
    copyreg.pickle(torch.device, _reduce_device)
    copyreg.pickle(torch.Generator, _reduce_generator)
    _spool_torch_save()
    _cover_torchscript()
    when_imported(_EXPORT, _cover_export)
    for target in ("torch.serialization:_save", "torch.serialization:_legacy_save"):
        patching.wrap(target, _noting_the_save)
    packager = "torch.package:PackageExporter.save_pickle"
    when_imported("torch.package", lambda: patching.wrap(packager, _noting_the_save))
