"""Serve the broker on a Unix socket. The kernel says who each caller is."""

import collections
import contextlib
import fcntl
import os
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from outboard.errors import BadSetting, HostUnavailable, OutboardError
from outboard.gpus import survey
from outboard.gpus.records import Machine
from outboard.leases import policy, protocol
from outboard.leases.broker import SAMPLE_SECONDS, Broker, Caller
from outboard.leases.news import News
from outboard.leases.store import Store

MAX_CONNECTIONS_OF_A_USER = 64
REQUEST_SECONDS = 5
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class _SharedReading:
    """Callers that arrive during one reading of the GPUs share the next."""

    def __init__(self) -> None:
        self._lock, self._started_at, self._latest = threading.Lock(), float("-inf"), Machine()

    def __call__(self) -> Machine:
        asked_at = time.monotonic()
        with self._lock:
            if self._started_at < asked_at:
                self._started_at, self._latest = time.monotonic(), survey.read()
            return self._latest


class Daemon:
    def __init__(self, config: Path, log: Callable[[str], None]) -> None:
        self._config, self._log = config, log
        rules = policy.load(config)
        self._broker = Broker(Store(Path(rules.database)), rules, _SharedReading())
        self._connections: collections.Counter[int] = collections.Counter()
        self._counting, self._is_stopping = threading.Lock(), threading.Event()

    def serve(self, on_ready: Callable[[str], None]) -> None:
        """Serve until SIGINT or SIGTERM. SIGHUP reads the file again. Stopping ends no lease."""
        path = Path(self._broker.policy.socket)
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                fcntl.flock(
                    stack.enter_context(open(f"{path}.lock", "w")), fcntl.LOCK_EX | fcntl.LOCK_NB
                )
                self._broker.restart()
                if path.is_socket():
                    path.unlink()
                listener.bind(str(path))
                path.chmod(0o666)
            except BlockingIOError:
                raise HostUnavailable(
                    f"Another daemon serves {path}.", "Stop that one first."
                ) from None
            except OSError as error:
                raise HostUnavailable(
                    f"Cannot listen at {path}: {error}.", f"Change `socket` in {self._config}."
                ) from None
            listener.listen(socket.SOMAXCONN)
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: self._is_stopping.set())
            signal.signal(signal.SIGHUP, lambda *_: self._reload())
            news = stack.enter_context(contextlib.closing(News(self._broker.store, self._log)))
            self._warn_of_names()
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
            on_ready(str(path))
            self._keep_time(news)

    def _reload(self) -> None:
        try:
            self._broker.policy = policy.load(self._config)
            self._log(f"Read {self._config} again.")
            self._warn_of_names()
        except BadSetting as error:
            self._log(f"{error} The earlier settings stay.")

    def _keep_time(self, news: News) -> None:
        while not self._is_stopping.is_set():
            try:
                seen = self._broker.handle(Caller(os.geteuid(), os.getpid()), protocol.Look())
                news.tell(seen, self._broker.policy)
            except OutboardError as error:
                news.tell_alerts([str(error)])
            time.sleep(SAMPLE_SECONDS)

    def _warn_of_names(self) -> None:
        for line in self._broker.policy.unknown_names():
            self._log(f"Warning: {line}")

    def _accept(self, listener: socket.socket) -> None:
        while not self._is_stopping.is_set():
            try:
                connection = listener.accept()[0]
            except OSError:  # Out of descriptors, for now.
                time.sleep(0.1)
                continue
            pid, uid, _ = _CREDENTIALS.unpack(
                connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            )
            with self._counting:
                if self._connections[uid] >= MAX_CONNECTIONS_OF_A_USER:
                    connection.close()  # Its client tries again.
                    continue
                self._connections[uid] += 1
            threading.Thread(
                target=self._answer, args=(connection, Caller(uid, pid)), daemon=True
            ).start()

    def _answer(self, connection: socket.socket, caller: Caller) -> None:
        try:
            with connection, contextlib.suppress(OSError):
                data = receive(connection, protocol.MAX_REQUEST_BYTES, REQUEST_SECONDS)
                connection.sendall(msgspec.json.encode(self._reply(caller, data)))
        finally:
            with self._counting:
                self._connections[caller.uid] -= 1

    def _reply(self, caller: Caller, data: bytes) -> protocol.Reply:
        if len(data) > protocol.MAX_REQUEST_BYTES:
            return protocol.Reply(refusal=f"A request may have {protocol.MAX_REQUEST_BYTES} bytes.")
        try:
            envelope = msgspec.json.decode(data, type=protocol.Envelope)
            if envelope.version != protocol.VERSION:
                older = "its outboard" if envelope.version > protocol.VERSION else "yours"
                return protocol.Reply(
                    refusal=f"The daemon speaks version {protocol.VERSION}. Upgrade {older}."
                )
            request = msgspec.json.Decoder(protocol.Request).decode(envelope.request)
            return protocol.Reply(self._broker.handle(caller, request))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return protocol.Reply(refusal=f"The request is malformed: {error}.")
        except OutboardError as error:
            return protocol.Reply(refusal=str(error))


def receive(connection: socket.socket, limit_bytes: int, seconds: float) -> bytes:
    """Read to the end, or to one byte over the limit."""
    data, deadline = bytearray(), time.monotonic() + seconds
    while len(data) <= limit_bytes:
        connection.settimeout(max(deadline - time.monotonic(), 0.001))
        if not (piece := connection.recv(min(limit_bytes + 1 - len(data), 1 << 16))):
            break
        data += piece
    return bytes(data)
