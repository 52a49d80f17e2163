"""Start a server. This process must set its environment before torch is imported."""

import dataclasses
import gc
import hashlib
import importlib.util
import os
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from outboard import settings
from outboard.diagnose.serving import working_first
from outboard.errors import BadSetting, CannotServe
from outboard.server import folders
from outboard.server.listener.accept import Log
from outboard.server.memory.upload_cache import UploadCache
from outboard.server.options import Options
from outboard.units import parse_seconds

MAX_SESSIONS = 64
_CONTEXT_BYTES = 600 << 20  # Of a lease's memory, for CUDA's context, which no allocator counts.


def open_device(
    device: str, count: int | None, say: Callable[[str], None], memory_fraction: float | None = None
) -> Options:
    """Raise CannotServe unless the device can run an operation."""
    grace_seconds = settings.SESSION_GRACE.read()
    settings.TF32.read()  # A mistake in it stops the server now, and not each session later.
    os.environ.pop(settings.CUDA_ALIAS.name, None)  # Here, cuda is this machine's own.
    # A thread that spins between kernels holds the core that another needs to finish its share.
    # OpenMP reads this as torch loads.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    folders.keep_files_private()
    if device == "cuda":
        variables, notes = working_first()
        os.environ.update(variables)
        for note in notes:
            say(f"Passing over {note}")
    gc.disable()  # Importing torch makes little garbage, and looking for it delays the start.
    from outboard.server.listener import probe

    gc.freeze()
    gc.enable()
    facts = probe.probe(device, count)
    if leased := settings.GPU_MEMORY.read():
        usable = leased - (facts.type == "cuda") * min(_CONTEXT_BYTES, leased // 2)
        memory_fraction = min(memory_fraction or 1, *(usable / g.total_bytes for g in facts.gpus))
    return Options(device, facts, grace_seconds, memory_fraction)


def open_any_device(
    device: str | None, count: int | None, gpus: int, say: Callable[[str], None]
) -> Options:
    """With no device given, take a GPU if one works. A CPU stands in for `gpus` of them."""
    try:
        return open_device(device or "cuda", count or (gpus if device == "cpu" else None), say)
    except CannotServe as error:
        if device:
            raise
        say(f"No usable GPU. {error}")
        return open_device("cpu", count or gpus, say)


def with_imports(options: Options, modules: Sequence[str]) -> Options:
    from outboard.server.listener import probe

    imported = probe.imported_operations(tuple(modules))
    facts = msgspec.structs.replace(options.facts, imported=imported)
    return dataclasses.replace(options, facts=facts, imports=tuple(modules))


def with_kernels(options: Options, is_allowed: bool) -> Options:
    if is_allowed:  # Triton reads this as it is imported, which only a session does.
        os.environ["TRITON_INTERPRET"] = str(int(options.facts.type == "cpu"))
    has_triton = importlib.util.find_spec("triton") is not None
    facts = msgspec.structs.replace(options.facts, allows_kernels=is_allowed, has_triton=has_triton)
    return dataclasses.replace(options, facts=facts)


def with_cache(options: Options, token: str, limit_bytes: int) -> Options:
    cache = UploadCache(folders.uploads_for(token), limit_bytes) if limit_bytes else None
    return dataclasses.replace(options, cache=cache)


def keep_seconds(given: str | None) -> float:
    try:
        return parse_seconds(given or settings.SESSION_KEEP.read())
    except BadSetting as error:
        raise BadSetting(f"{settings.SESSION_KEEP.name}: {error}") from None


def with_parking(options: Options, seconds: float) -> Options:
    """The code is read now, because an upgrade may replace it under a running server."""
    package, code = Path(__file__).parent.parent, hashlib.sha256()
    for part in ("server", "wire"):
        for file in sorted((package / part).rglob("*.py")):
            code.update(file.read_bytes())
    return dataclasses.replace(options, keep_seconds=seconds, code=code.hexdigest()[:16])


def serve(
    server: socket.socket,
    token: str,
    options: Options,
    max_sessions: int,
    log: Log,
    on_ready: Callable[[], None],
    until_closed: int | None = None,
) -> None:
    from outboard.server.listener.supervisor import Supervisor

    Supervisor(server, token, options, max_sessions, log).serve(on_ready, until_closed)
