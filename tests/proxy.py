"""A TCP relay that can delay, cut and go silent. "up" is from the client to the server."""

import contextlib
import math
import queue
import socket
import struct
import threading
import time


def _start(job, *arguments):
    threading.Thread(target=job, args=arguments, daemon=True).start()


def _reset(connection):
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.shutdown(socket.SHUT_RDWR)


class Proxy:
    def __init__(self, server_port):
        self.server_port = server_port  # None is an outage: new connections are closed.
        self.delay_seconds = 0
        self.bytes_per_second = math.inf
        self.connections = self.traps_sprung = 0
        self.swallowed = {"up": bytearray(), "down": bytearray()}
        self.passed = {"up": 0, "down": 0}
        self._pairs, self._silenced, self._trap = [], set(), None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        _start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _reset(self._listener)
        self._listener.close()
        self.cut()

    def cut(self):
        pairs, self._pairs = self._pairs, []
        for pair in pairs:
            for end in pair:
                _reset(end)

    def go_silent(self, *ways):
        """Open connections swallow what goes these ways, closes included. New ones work."""
        for pair in self._pairs:
            self._silenced.update((pair, way) for way in ways or ("up", "down"))

    def after(self, way, size_bytes, action):
        """Run the action when that many more bytes have gone that way."""
        self._trap = [way, size_bytes, action]

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    if self.server_port is None:
                        raise ConnectionRefusedError
                    far = socket.create_connection(("127.0.0.1", self.server_port))
                except OSError:
                    near.close()
                    continue
                self.connections += 1
                self._pairs.append((near, far))
                for way, source, sink in (("up", near, far), ("down", far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    on_the_way = queue.Queue(64)
                    _start(self._receive, source, on_the_way)
                    _start(self._deliver, (near, far), way, sink, on_the_way)

    def _receive(self, source, on_the_way):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                on_the_way.put((time.monotonic() + self.delay_seconds, data))
        on_the_way.put(None)

    def _deliver(self, pair, way, sink, on_the_way):
        for due, data in iter(on_the_way.get, None):
            time.sleep(max(due - time.monotonic(), 0) + len(data) / self.bytes_per_second)
            trap = self._trap
            self.passed[way] += len(data)
            with contextlib.suppress(OSError):
                if trap and trap[0] == way and pair in self._pairs:
                    if trap[1] < len(data):
                        self._trap = None
                        sink.sendall(data[: trap[1]])
                        data = data[trap[1] :]
                        self.traps_sprung += 1
                        trap[2]()
                    trap[1] -= len(data)
                if (pair, way) not in self._silenced:
                    sink.sendall(data)
                else:
                    self.swallowed[way] += data
        if (pair, way) not in self._silenced:
            _reset(sink)
