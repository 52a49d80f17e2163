"""The process that owns a run: it starts the program, keeps its output, and notes how it ended.

It belongs to no login, so no link can end it. Agents attach through an abstract socket, which
needs no disk. The program never waits for them, and output that the disk refuses is kept in memory.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import queue
import signal
import socket
import struct
import subprocess
import termios
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from outboard.process.table import Processes
from outboard.remote.agent.base import FORMAT, write_record
from outboard.remote.agent.channel import encode, write_all
from outboard.remote.agent.runs.records import FRAME

MAX_UNWRITTEN_BYTES = 64 << 20
END_BYTES = 200  # Set aside at the start, so that a full disk does not lose the exit code.
_PIECE_BYTES = 64 << 10
_LINGER_SECONDS = 2  # A process that the program left behind may keep its output open.
_ADOPT_ORPHANS, _SIGNAL_TERMINAL = 36, 0x40045436  # PR_SET_CHILD_SUBREAPER, and TIOCSIG.
_KEYS = {signal.SIGINT: termios.VINTR, signal.SIGQUIT: termios.VQUIT}
_DROPPED = b"\noutboard: The host's disk is full, so some output is missing here.\n"


def is_own_user(connection: socket.socket) -> bool:
    """Anyone can connect to an abstract socket, or take the name of one that has gone."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.getuid())


def messages_in(reader: IO[bytes]) -> Iterator[tuple[str, Any, bytes]]:
    with contextlib.suppress(OSError):
        while (line := reader.readline()).endswith(b"\n"):
            kind, value, size = json.loads(line)
            if len(data := reader.read(size or 0)) < (size or 0):
                return
            yield kind, value, data


def _in_thread(job: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=job, args=arguments, daemon=True)
    thread.start()
    return thread


class Output:
    """Hold `changed` to use it."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR)
        self._written = os.fstat(self._file).st_size  # A job that runs again adds to it.
        self._unwritten, self._is_dropping = bytearray(), False
        self.changed = threading.Condition()

    @property
    def size(self) -> int:
        return self._written + len(self._unwritten)

    def add(self, stream: int, data: bytes) -> None:
        self.flush()
        was_dropping = self._is_dropping
        self._is_dropping = len(self._unwritten) > MAX_UNWRITTEN_BYTES
        if self._is_dropping:
            stream, data = 2, b"" if was_dropping else _DROPPED
        if data:
            self._unwritten += FRAME.pack(stream, len(data)) + data
            self.flush()
            self.changed.notify_all()

    def flush(self) -> bool:
        with contextlib.suppress(OSError):
            while self._unwritten:
                count = os.pwrite(self._file, self._unwritten[:_PIECE_BYTES], self._written)
                self._written += count
                del self._unwritten[:count]
        return not self._unwritten

    def read(self, offset: int) -> bytes:
        if offset < self._written:
            return os.pread(self._file, min(4 * _PIECE_BYTES, self._written - offset), offset)
        start = offset - self._written
        return bytes(self._unwritten[start : start + _PIECE_BYTES])


class Supervisor:
    def __init__(self, task: dict[str, Any]) -> None:
        self._task, self._folder = task, Path(task["records"])
        self._output, self._has_ended = Output(self._folder / "output"), False
        self._terminal: int | None = None
        self._input: int | None = None
        self._readers: dict[int, int] = {}  # The stream that each descriptor feeds.
        self._unwanted: set[int] = set()
        self._typed: queue.Queue[tuple[str, bytes]] = queue.Queue()
        # By the laptop's command: the bytes of input that have come, and that the program has.
        self._received: dict[str, int] = {}
        self._taken: dict[str, int] = {}
        self._program: subprocess.Popen[bytes] | None = None

    def serve(self) -> None:
        ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
        signal.signal(signal.SIGHUP, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self._signal(signal.SIGTERM))
        exit_code = self._start()
        copiers = [_in_thread(self._copy, *pair) for pair in self._readers.items()]
        self._listen_for_logins()
        _in_thread(self._feed)
        while self._program and exit_code is None:
            pid, status = os.wait()
            if pid == self._program.pid:
                code = self._program.returncode = os.waitstatus_to_exitcode(status)
                exit_code = code if code >= 0 else 128 - code
        deadline = time.monotonic() + _LINGER_SECONDS
        for copier in copiers:
            copier.join(max(deadline - time.monotonic(), 0))
        self._note_end(exit_code)
        with contextlib.suppress(ChildProcessError):  # What it left running can still print.
            while True:
                os.wait()
        while True:
            with self._output.changed:
                if self._output.flush() or not self._folder.exists():
                    os._exit(0)
            time.sleep(1)

    def _listen_for_logins(self) -> None:
        _in_thread(self._accept, socket.socket(fileno=self._task["listener"]))

    def _note_end(self, exit_code: int | None) -> None:
        end = {"version": FORMAT.version, "exit_code": exit_code, "ended": time.time()}
        while self._folder.exists():
            with contextlib.suppress(OSError), (self._folder / "end.json").open("r+b", 0) as file:
                file.write(json.dumps(end).encode().ljust(END_BYTES))
                os.fsync(file.fileno())
                break
            time.sleep(1)
        with self._output.changed:
            self._has_ended = True
            self._output.changed.notify_all()

    def _start(self) -> int | None:
        """Return an exit code, as a shell's, if the program cannot start."""
        ends, task = self._open_streams(), self._task

        def prepare() -> None:
            for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
                signal.signal(number, signal.SIG_DFL)
            if task["streams"][0] == "terminal":
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        try:
            self._program = subprocess.Popen(
                task["command"],
                cwd=task["folder"],
                env=task["variables"],
                stdin=ends[0],
                stdout=ends[1],
                stderr=ends[2],
                umask=task["umask"],
                start_new_session=True,
                preexec_fn=prepare,
            )
        except OSError as error:
            text = f"Cannot run {task['command'][0]!r} on the host: {error.strerror}."
            with self._output.changed:
                self._output.add(2, f"outboard: {text}\n".encode(errors="replace"))
            return 127 if isinstance(error, FileNotFoundError) else 126
        finally:
            for end in set(ends):
                os.close(end)
        pid = self._program.pid
        with contextlib.suppress(OSError):
            write_record(
                self._folder / "program.json", {"pid": pid, "birth": Processes().birth(pid)}
            )
        return None

    def _open_streams(self) -> list[int]:
        """Return the program's ends. Each stream is a `terminal`, a `pipe`, `stdout` or `none`."""
        streams, ends, far = self._task["streams"], list[int](), -1
        if "terminal" in streams:
            self._terminal, far = os.openpty()
            mode = termios.tcgetattr(far)
            mode[1] &= ~termios.ONLCR  # The laptop's own terminal does that.
            termios.tcsetattr(far, termios.TCSANOW, mode)
            self._resize(self._task["size"])
            self._readers[self._terminal] = streams.index("terminal", 1)
        for number, kind in enumerate(streams):
            if kind == "pipe":
                reader, writer = os.pipe()
                ends.append(writer if number else reader)
                if number:
                    self._readers[reader] = number
                else:
                    self._input = writer
            elif kind == "none":
                ends.append(os.open(os.devnull, os.O_RDONLY))
            else:
                ends.append(far if kind == "terminal" else ends[1])
        if streams[0] == "terminal":
            self._input = self._terminal
        return ends

    def _copy(self, reader: int, stream: int) -> None:
        with contextlib.suppress(OSError):  # A terminal's end of file.
            while stream not in self._unwanted and (data := os.read(reader, _PIECE_BYTES)):
                with self._output.changed:
                    self._output.add(stream, data)
        if reader != self._terminal:
            os.close(reader)

    def _feed(self) -> None:
        with contextlib.suppress(OSError):  # The program has closed its input.
            while self._input is not None:
                client, data = self._typed.get()
                if not data and self._input != self._terminal:
                    return os.close(self._input)
                write_all(self._input, data)
                with self._output.changed:
                    self._taken[client] = self._taken.get(client, 0) + len(data)
                    self._output.changed.notify_all()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(OSError):
                if is_own_user(connection := listener.accept()[0]):
                    _in_thread(self._listen, connection)

    def _listen(self, connection: socket.socket) -> None:
        client, has_left = "", threading.Event()
        for kind, value, data in messages_in(connection.makefile("rb")):
            with contextlib.suppress(OSError, termios.error):
                if kind == "follow":
                    client = value["client"]
                    _in_thread(self._send, connection, has_left, value)
                elif kind == "input":
                    self._take_input(client, value, data)
                elif kind == "signal":
                    self._signal(signal.Signals[value])
                elif kind == "resize":
                    self._resize(value)
                elif kind == "close":  # The reader has left, as `head` does.
                    self._unwanted.add(value)
        with self._output.changed:
            has_left.set()
            self._output.changed.notify_all()

    def _take_input(self, client: str, offset: int, data: bytes) -> None:
        """After a break the laptop sends again what was not confirmed. No bytes mean the end."""
        with self._output.changed:
            had = self._received.get(client, 0)
            if offset <= had and ((new := data[had - offset :]) or not data):
                self._received[client] = had + len(new)
                self._typed.put((client, new))

    def _send(self, connection: socket.socket, has_left: threading.Event, asked: Any) -> None:
        offset, client, told, output = asked["offset"], asked["client"], 0, self._output
        with contextlib.suppress(OSError):
            while not has_left.is_set():
                with output.changed:
                    data, taken = output.read(offset), self._taken.get(client, 0)
                    if not data and taken == told:
                        if self._has_ended or not asked["waits"]:
                            break
                        if not has_left.is_set():
                            output.changed.wait()
                        continue
                connection.sendall(encode("output", taken, data))
                offset, told = offset + len(data), taken
            connection.shutdown(socket.SHUT_RDWR)

    def _signal(self, number: signal.Signals) -> None:
        """Each reaches the program as it would from a shell on the laptop."""
        if not self._program or self._program.returncode is not None:
            return
        with contextlib.suppress(OSError):
            if self._terminal is None or self._input != self._terminal:
                os.killpg(self._program.pid, number)
            elif number not in _KEYS:
                os.kill(self._program.pid, number)
            elif (mode := termios.tcgetattr(self._terminal))[3] & termios.ISIG:
                fcntl.ioctl(self._terminal, _SIGNAL_TERMINAL, number)
            else:  # The program reads such keys itself.
                os.write(self._terminal, mode[6][_KEYS[number]])

    def _resize(self, size: list[int]) -> None:
        if self._terminal is not None:
            fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))


def serve(task: dict[str, Any]) -> None:
    Supervisor(task).serve()
