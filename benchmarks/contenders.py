"""The processes that are compared: native PyTorch, outboard, and the `rgpu` package on PyPI."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

PEER = "rgpu 0.1.1"
START_SECONDS = 180


class WorkloadFailed(Exception):
    pass


class Contender:
    def __init__(
        self,
        name: str,
        client: psutil.Popen,
        server: psutil.Popen | None,
        relay: psutil.Popen | None,
    ) -> None:
        self.name, self._client, self._server, self._relay = name, client, server, relay

    def set_link(self, round_trip_seconds: float, bytes_per_second: float) -> None:
        print(round_trip_seconds, bytes_per_second, file=self._relay.stdin, flush=True)
        self._relay.stdout.readline()

    def ask(self, method: str, *arguments: Any) -> Any:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._client.stdin.fileno(), json.dumps([method, *arguments]).encode() + b"\n")
        line = self._client.stdout.readline()
        if not line:
            raise WorkloadFailed(f"the {self.name} client has exited")
        answer = json.loads(line)
        if "error" in answer:
            raise WorkloadFailed(answer["error"])
        return answer["value"]

    def processes(self) -> list[int]:
        """The ids of the client, and of its session if it has one."""
        sessions = self._server.children() if self._server else []
        return [self.ask("process"), *(session.pid for session in sessions)]

    def server_cpu_seconds(self) -> float:
        processes = [self._server, *self._server.children()] if self._server else []
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def client_bytes(self) -> int:
        return self._client.memory_info().rss


@contextlib.contextmanager
def _running(command: list[str], env: dict[str, str], **options: Any) -> Iterator[psutil.Popen]:
    process = psutil.Popen(command, env=env, text=True, **options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def _wait_until_listening(server: psutil.Popen, port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not any(c.laddr.port == port and c.status == "LISTEN" for c in server.net_connections()):
        if server.poll() is not None or time.monotonic() > deadline:
            raise SystemExit(f"The server did not start. Run it to see why: {server.args}")
        time.sleep(0.1)


@contextlib.contextmanager
def start(
    name: str,
    python: str,
    device: str,
    relayed: bool = False,
    under: dict[str, list[str]] | None = None,
    script: str = "worker.py",
    variables: dict[str, str] | None = None,
) -> Iterator[Contender]:
    """Start a client, and unless the name is "native", the server of the same environment.

    The client named "alias" says cuda, and runs under `outboard run`. `under` has a command to put
    before the "client" and the "server".
    """
    env = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"} | (variables or {})
    env.pop("RGPU_OPSERVER", None)
    env["RGPU_SESSION_KEEP"] = "0"  # The client is killed, and must leave nothing on the disk.
    under = under or {"client": [], "server": []}
    with contextlib.ExitStack() as stack:
        server = relay = None
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        if name != "native":
            with socket.create_server(("127.0.0.1", 0)) as placeholder:
                port = placeholder.getsockname()[1]
            env |= {"RGPU_OPSERVER": f"127.0.0.1:{port}", "RGPU_TOKEN": secrets.token_hex(16)}
            module = ["outboard", "serve"] if python == sys.executable else ["rgpu.server"]
            command = [
                *under["server"],
                python,
                "-m",
                *module,
                "--device",
                device,
                "--port",
                str(port),
            ]
            command += ["--allow-kernels"] * (python == sys.executable)
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            server = stack.enter_context(_running(command, env, **quiet))
            _wait_until_listening(server, port)
        if relayed:
            command = [sys.executable, str(Path(__file__).with_name("relay.py")), str(port)]
            relay = stack.enter_context(_running(command, env, **pipes))
            env["RGPU_OPSERVER"] = relay.stdout.readline().strip()
        worker = [*under["client"], python, str(Path(__file__).with_name(script))]
        command = [*worker, "rgpu" if server else device]
        if name == "alias":
            run = [python, "-m", "outboard", "run", "--server", env["RGPU_OPSERVER"]]
            command = [*run, "--", *worker, "cuda"]
        yield Contender(name, stack.enter_context(_running(command, env, **pipes)), server, relay)
