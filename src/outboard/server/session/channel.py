"""A session's frames, carried by one connection after another.

The session's main thread reads and sends. Two others, in watchers.py, attach new connections and
send heartbeats, so that a long kernel holds up neither.
"""

import collections
import contextlib
import io
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from outboard.remote.sockets import tune
from outboard.wire import frames
from outboard.wire.frames import Kind
from outboard.wire.plans import Record

IDLE_SECONDS = 1
SPIN_SECONDS = 0.001
_JOIN_BELOW_BYTES = 16 << 10

Body = bytes | memoryview


class Disconnected(Exception):
    """The connection broke in the middle of a frame. The client will send that frame again."""


class SavedChannel(Record, frozen=True):
    last_sent: int
    last_done: int
    unconfirmed: list[tuple[int, bytes, memoryview]]


class _Connection(io.RawIOBase):
    """One connection."""

    def __init__(
        self, connection: socket.socket, on_idle: Callable[[], None], spin_seconds: float
    ) -> None:
        connection.setblocking(True)
        with contextlib.suppress(OSError):  # The peer may have reset the connection already.
            tune(connection)
            timeout = struct.pack("ll", IDLE_SECONDS, 0)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
        self.connection, self._on_idle = connection, on_idle
        self.received_bytes = 0
        watched = select.poll()
        watched.register(connection, select.POLLIN)
        self._poll, self._spin_seconds = watched.poll, spin_seconds
        self.is_starved = False
        self.broken_at: float | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        while True:
            try:
                if self._spin_seconds and not self.is_starved:
                    self._spin()
                count = self.connection.recv_into(target)
            except BlockingIOError:
                self.is_starved = True
                self._on_idle()
                continue
            except OSError:
                count = 0
            self.is_starved = False
            self.received_bytes += count
            if count == 0:
                self.mark_broken()
            return count

    def _spin(self) -> None:
        """Waking takes as long as several launches, and may put this on the sender's core."""
        until = time.perf_counter() + self._spin_seconds
        while not self._poll(0) and time.perf_counter() < until:
            os.sched_yield()

    def mark_broken(self) -> None:
        self.broken_at = self.broken_at or time.monotonic()

    def __del__(self) -> None:  # Only now can no thread be using the descriptor.
        self.connection.close()


class Channel:
    def __init__(
        self, connection: socket.socket, welcome: bytes, welcome_back: bytes, spins: bool
    ) -> None:
        self._spin_seconds = SPIN_SECONDS if spins else 0
        self.on_idle: Callable[[], None] = lambda: None
        self._welcome = welcome_back
        self._current = self._new_connection(connection)
        self._attached = threading.Condition()

        self._sending = threading.Lock()  # Guards the next four, and writes to the line.
        self._encoder = frames.Encoder()
        self._unsent: list[Body] = [welcome]
        self._unconfirmed: collections.deque[tuple[int, bytes, Body]] = collections.deque()
        self._may_borrow = False

        self._last_done = 0
        self._is_stopped = False
        self._start_reading()

    def save(self) -> SavedChannel:
        kept = [(number, header, memoryview(body)) for number, header, body in self._unconfirmed]
        return SavedChannel(self._encoder.last_number, self._last_done, kept)

    def restore(self, saved: SavedChannel) -> None:
        self._encoder.last_number, self._last_done = saved.last_sent, saved.last_done
        self._unconfirmed.extend((n, header, bytes(body)) for n, header, body in saved.unconfirmed)

    def stop_reading(self) -> None:
        """Let the main thread finish its frame, and give it no other."""
        with self._attached:
            self._is_stopped = True
            self._attached.notify_all()
        self._shut(socket.SHUT_RD)

    def cut(self) -> None:
        """Wake whoever is blocked on the connection."""
        self._shut(socket.SHUT_RDWR)

    def _shut(self, how: int) -> None:
        with contextlib.suppress(OSError):
            self._current.connection.shutdown(how)

    @property
    def is_sending(self) -> bool:
        return self._sending.locked()

    def _new_connection(self, connection: socket.socket) -> _Connection:
        return _Connection(connection, lambda: self.on_idle(), self._spin_seconds)

    def _start_reading(self) -> None:
        self._reader = io.BufferedReader(self._current, 32 << 10)
        self._decoder = frames.Decoder(self._last_done)

    def attach(self, connection: socket.socket, last_frame: int) -> None:
        """Shut out the old connection, and queue all that the client lacks for the new one."""
        self.cut()
        self.confirm(last_frame)
        with self._sending, self._attached:
            self._current = self._new_connection(connection)
            self._unsent = [self._welcome]
            for _, header, body in self._unconfirmed:
                self._unsent += header, body
            self._attached.notify_all()

    @property
    def broken_at(self) -> float | None:
        return self._current.broken_at

    def hang_up(self, kind: Kind) -> NoReturn:
        """Say why, and read no more of this connection."""
        self.send(kind)
        self.flush()
        current: Any = self._reader.raw
        current.mark_broken()
        raise Disconnected

    def wait_for_new_connection(self) -> bool:
        """Return False if there will be none."""
        with self._attached:
            self._attached.wait_for(
                lambda: self._is_stopped or self._current is not self._reader.raw
            )
            if not self._is_stopped:
                self._start_reading()
            return not self._is_stopped

    def next_header(self) -> tuple[frames.Header, bool]:
        """Return a header, and whether its frame is a repeat of one that is done."""
        self.flush()
        if self._is_stopped:
            raise Disconnected
        header = self._decoder.feed(self.read(self._decoder.missing_bytes))
        assert header is not None
        return header, 0 < header.number <= self._last_done

    def read(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) != size:
            raise Disconnected
        return data

    def read_into(self, target: memoryview) -> None:
        if self._reader.readinto(target) != len(target):
            raise Disconnected

    def mark_done(self, header: frames.Header) -> None:
        self._last_done = header.number

    def confirm(self, last_frame: int) -> None:
        if self._unconfirmed:
            with self._sending:
                while self._unconfirmed and self._unconfirmed[0][0] <= last_frame:
                    self._unconfirmed.popleft()

    def allow_borrowing(self, is_allowed: bool) -> None:
        """While no storage can change, keep large bodies by reference. Copy them before one can.

        A download's frames are usually confirmed by then, so it needs no copy at all.
        """
        if self._may_borrow and not is_allowed:
            with self._sending:
                kept = [(number, header, bytes(body)) for number, header, body in self._unconfirmed]
                self._unconfirmed = collections.deque(kept)
                self._unsent = [bytes(piece) for piece in self._unsent]
        self._may_borrow = is_allowed

    def send(self, kind: Kind, body: Body = b"", subject: int = 0, offset: int = 0) -> None:
        """Queue a frame, and keep it until it is confirmed. A broken connection is no error."""
        kept = body if self._may_borrow and len(body) >= _JOIN_BELOW_BYTES else bytes(body)
        with self._sending:
            header = self._encoder.header(kind, len(kept), subject, offset)
            if kind not in frames.UNNUMBERED:
                self._unconfirmed.append((self._encoder.last_number, header, kept))
            self._unsent += header, kept
            if len(kept) >= _JOIN_BELOW_BYTES:
                self._write()

    def send_heartbeat(self) -> None:
        with self._sending:
            current = self._current
            self._unsent.append(
                self._encoder.header(Kind.HEARTBEAT, 0, current.received_bytes, current.is_starved)
            )
            self._write()

    def flush(self) -> None:
        if self._unsent:
            with self._sending:
                self._write()

    def _write(self) -> None:
        pieces, self._unsent = self._unsent, []
        if sum(map(len, pieces)) < _JOIN_BELOW_BYTES:
            pieces = [b"".join(pieces)]
        try:
            for piece in pieces:
                self._current.connection.sendall(piece)
        except OSError:
            self._current.mark_broken()
