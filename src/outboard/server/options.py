"""What a server was started with, and what each of its sessions is given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from outboard.server.memory.upload_cache import UploadCache
from outboard.wire import handshake


@dataclass(frozen=True)
class Options:
    device: str  # "cpu", "cuda:N", or "cuda" for the first of the visible GPUs and those after it.
    facts: handshake.DeviceFacts
    grace_seconds: float
    memory_fraction: float | None = None
    imports: tuple[str, ...] = ()
    cache: UploadCache | None = None  # Each session gets its own copy, by the fork.
    keep_seconds: float = 0  # How long a parked session is kept. With 0, none is parked.
    code: str = ""  # A digest of outboard's own.
    chosen: tuple[int, ...] = ()  # The server's numbers for a session's GPUs.

    def choosing(self, gpus: Sequence[int]) -> "Options":
        chosen = tuple(dict.fromkeys(gpus or range(len(self.facts.gpus))))
        facts = msgspec.structs.replace(self.facts, gpus=tuple(self.facts.gpus[n] for n in chosen))
        return replace(self, facts=facts, chosen=chosen)
