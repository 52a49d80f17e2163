"""Where a command's results go."""

from typing import Protocol

from outboard.wire.frames import Kind


class Replies(Protocol):
    def send(
        self, kind: Kind, body: bytes | memoryview = ..., subject: int = ..., offset: int = ...
    ) -> None: ...

    def flush(self) -> None: ...
