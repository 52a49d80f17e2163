"""One login with the system's ssh. It carries the agent's conversation and the tunnel.

ssh ends when its stdin closes, so it cannot outlive this process. The user's text reaches the host
only on that stdin, and never in a command that a shell reads.
"""

import contextlib
import json
import math
import os
import queue
import selectors
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

from outboard.errors import CannotDeploy, HostUnreachable
from outboard.process.threads import start_thread
from outboard.remote.agent.base import MARK
from outboard.remote.sockets import SocketFolder
from outboard.remote.ssh_errors import SshErrors
from outboard.remote.target import Say, Target
from outboard.wire.address import Address, SocketPath

CONNECT_SECONDS = 12
LOGIN_SECONDS = 300  # Someone may be typing a password.
MAX_LINE_BYTES = 1 << 20
_QUIET_SECONDS = 3
_LAST_OUTPUT_SECONDS = 1
_NO_PYTHON = "outboard-found-no-python"
# In the order of their imports.
AGENT_MODULES = (
    *("errors", "stored", "process.children", "process.locks", "process.table"),
    *(f"remote.agent.{name}" for name in ("base", "facts", "removing", "installing", "serving")),
    "remote.agent.loop",
)
# Any login shell reads this, csh and fish too: it is one line, with no ! or \ in it.
_BOOTSTRAP = (
    'sh -c \'IFS= read -r p; case $p in "~/"*) p=$HOME/${p#??};; esac; '
    'if [ -n "$p" ]; then set -- "$p"; '
    "else set -- python3 python3.13 python3.12 python3.11 python3.14 python; fi; "
    'for c; do "$c" -I -c "import tomllib" </dev/null >/dev/null 2>&1 && '
    'exec "$c" -I -c "exec(eval(input()))"; done; '
    f'echo {_NO_PYTHON} $("$1" -V 2>&1 </dev/null)\''
)
_LOADER = """
import sys, types
for name, source in sources.items():
    module = sys.modules[name] = types.ModuleType(name)
    module.__path__ = []
    exec(compile(source, name, "exec"), vars(module))
module.serve()
"""


def _agent_sources() -> dict[str, str]:
    """Return each module's source by its name. The packages above them are sent empty."""
    root, sources = Path(__file__).parent.parent, {"outboard": ""}
    for name in AGENT_MODULES:
        parts = name.split(".")
        for depth in range(1, len(parts)):
            sources.setdefault(".".join(["outboard", *parts[:depth]]), "")
        sources[f"outboard.{name}"] = root.joinpath(*parts).with_suffix(".py").read_text("utf-8")
    return sources


def ssh_command(target: Target, *first_options: str) -> list[str]:
    """However quiet the user has made ssh, it still says what is wrong with a host's key."""
    command = _command_with(target, *first_options)
    asking = ["ssh", "-G", *command[1:]]
    shown = subprocess.run(
        asking, stdin=subprocess.DEVNULL, capture_output=True, check=False
    ).stdout
    is_quiet = any(b"\nloglevel %b" % level in shown for level in (b"QUIET", b"SILENT", b"FATAL"))
    return _command_with(target, "LogLevel=ERROR", *first_options) if is_quiet else command


def _command_with(target: Target, *first_options: str) -> list[str]:
    seconds = math.ceil(target.timeout_or(CONNECT_SECONDS))
    # ssh keeps the first value of each option: ours that must hold, the user's, our defaults.
    options = [
        *(*first_options, "RemoteCommand=none", "ClearAllForwardings=yes"),
        *target.ssh_options,
        *(f"ConnectTimeout={seconds}", "ServerAliveInterval=4", "ServerAliveCountMax=3"),
    ]
    command = ["ssh", "-T", *(word for option in options for word in ("-o", option))]
    command += ["-p", str(target.ssh_port)] if target.ssh_port else []
    command += ["-i", target.identity] if target.identity else []
    return [*command, "--", target.host]


class Login:
    def __init__(self, target: Target, say: Say) -> None:
        if not shutil.which("ssh"):
            raise HostUnreachable("There is no ssh on this machine.", "Install OpenSSH's client.")
        self.target, self._say = target, say
        self._folder = SocketFolder()
        self._socket = self._folder.socket("ssh").path
        self._messages: queue.Queue[Any] = queue.Queue()
        self._errors = SshErrors(target.host, say)
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        # Ctrl-C is the program's, which may still want to save its work through the tunnel.
        deaf = ["sh", "-c", 'trap "" INT QUIT; exec "$@"', "sh"]
        master = (f'ControlPath="{self._socket}"', "ControlMaster=yes", "ControlPersist=no")
        self._ssh = subprocess.Popen([*deaf, *ssh_command(target, *master), _BOOTSTRAP], **pipes)
        start_thread(self._read)
        try:
            self._greet()
        except BaseException:
            self.close()
            raise
        finally:
            self._errors.pass_on_warnings()

    def _greet(self) -> None:
        sources = _agent_sources()
        text = f"{self.target.remote_python or ''}\n" + ascii(f"sources = {sources!r}{_LOADER}")
        start_thread(lambda: self._write(text))  # ssh reads none of it until it has logged in.
        seconds = self.target.timeout_or(LOGIN_SECONDS) + _QUIET_SECONDS
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                self._answer(_QUIET_SECONDS)
                return
            self._errors.pass_on_all()  # Such as a second factor's instructions.
        raise HostUnreachable(
            f"Logging in to {self.target.host} took more than {seconds:g} s.",
            f"Check that `ssh {self.target.host} true` ends, or give a longer --timeout.",
        )

    def ask(self, name: str, *arguments: Any) -> Any:
        """Call a function of the agent's."""
        self._write(json.dumps([name, *arguments]))
        return self._answer(None)

    def interrupt(self) -> None:
        """Make a `watch` that another thread has asked for return."""
        self._write("")

    def _write(self, line: str) -> None:
        assert self._ssh.stdin
        with contextlib.suppress(OSError, ValueError):  # The answer that does not come says why.
            self._ssh.stdin.write(f"{line}\n".encode())
            self._ssh.stdin.flush()

    def _answer(self, seconds: float | None) -> Any:
        while True:
            match self._messages.get(timeout=seconds):
                case ["say", line]:
                    self._say(line)
                case ["done", value]:
                    return value
                case ["problem", [cause, next_step]]:
                    raise CannotDeploy(cause, next_step)
                case _:
                    self._messages.put(None)
                    raise self._errors.failure()

    def _read(self) -> None:
        """Take stderr first, so that what ssh said at the login is known before any answer."""
        assert self._ssh.stdout and self._ssh.stderr
        output, errors, unfinished = self._ssh.stdout, self._ssh.stderr, b""
        with output, errors, selectors.DefaultSelector() as pipes:
            for pipe in (output, errors):
                pipes.register(pipe, selectors.EVENT_READ)
            while output in pipes.get_map():
                ready = [key.fileobj for key, _ in pipes.select()]
                pipe = errors if errors in ready else output
                if not (data := os.read(pipe.fileno(), 1 << 16)):
                    pipes.unregister(pipe)
                elif pipe is errors:
                    self._errors.feed(data)
                else:
                    *lines, unfinished = (unfinished[-MAX_LINE_BYTES:] + data).split(b"\n")
                    for line in lines:
                        self._take(line.decode(errors="replace"))
            while (
                pipes.get_map()
                and pipes.select(_LAST_OUTPUT_SECONDS)
                and (data := os.read(errors.fileno(), 1 << 16))
            ):
                self._errors.feed(data)
            self._messages.put(None)

    def _take(self, line: str) -> None:
        if MARK in line:
            with contextlib.suppress(ValueError):
                self._messages.put(json.loads(line.partition(MARK)[2]))
        elif _NO_PYTHON in line:
            self._messages.put(["problem", self._no_python(line.partition(_NO_PYTHON)[2])])

    def _no_python(self, found: str) -> tuple[str, str]:
        name, found = self.target.remote_python or "python3", found.strip()[:200]
        what = f"is too old: {found}" if found.startswith("Python ") else f"does not run: {found}"
        return (
            f"Outboard needs Python 3.11 or later on {self.target.host}, and its {name} {what}.",
            "Install one there, with conda for example, and name it with --remote-python.",
        )

    def check_host_key(self) -> None:
        """ssh would refuse a forward now, but does not check one that is added after the login."""
        self._errors.check_host_key()

    def forward(self, near: SocketPath, far: Address) -> None:
        self.check_host_key()
        Path(near.path).unlink(missing_ok=True)  # An earlier login may have left this socket.
        ends = f"{near.path}:{far.path if isinstance(far, SocketPath) else far}"
        command = ["ssh", "-F", os.devnull, "-S", self._socket, "-O", "forward", "-L", ends, "host"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        self._folder.close()  # The control socket is not needed again.
        if done.returncode != 0:
            said = done.stderr.decode(errors="replace").strip()[-300:]
            raise HostUnreachable(
                f"ssh could not open a tunnel: {said}", "\nCheck that it is OpenSSH's."
            )

    def close(self) -> None:
        self._ssh.terminate()  # So that it restores the terminal, if it is asking for a password.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._ssh.wait(0.3)
        self._ssh.kill()
        self._ssh.wait()
        with contextlib.suppress(OSError):
            assert self._ssh.stdin
            self._ssh.stdin.close()
        self._folder.close()
