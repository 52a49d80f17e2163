"""One ssh process that runs our shell on the host: starting it, its pipes, and its tunnels.

ssh ends when its stdin closes, so it cannot outlive this process.
"""

import contextlib
import os
import queue
import selectors
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

from outboard.errors import CannotDeploy, HostUnreachable, ProtocolError
from outboard.process.threads import start_thread
from outboard.remote import bootstrap
from outboard.remote.agent.channel import BEAT_SECONDS, write_all
from outboard.remote.messages import Decoder, Message
from outboard.remote.sockets import SocketFolder
from outboard.remote.ssh import Ssh, through_master
from outboard.remote.ssh_errors import SshErrors
from outboard.remote.target import Say
from outboard.wire.address import Address, SocketPath

LOGIN_SECONDS = 300  # Someone may be typing a password.
# ssh's own ServerAliveInterval would also cut short the wait for a second factor.
SILENCE_SECONDS = 5 * BEAT_SECONDS
_QUIET_SECONDS = 3  # What ssh has printed by then may be a second factor's instructions.
_SLOW_SHELL_SECONDS, _SLOW_LOGIN_SECONDS, _STALE_MASTER_SECONDS = 6, 30, 30
_LAST_OUTPUT_SECONDS = 1
_MAX_QUEUED = 64
_GUARD = (
    "Keep such lines to logins with a terminal: put `case $- in *i*) ;; *) return;; esac` above "
    "them. `ssh {host} true` must end by itself."
)


class StaleMaster(HostUnreachable):
    """The user's own open connection does not answer, as after a sleep."""


class Connection:
    def __init__(self, ssh: Ssh, say: Say, may_share: bool = True) -> None:
        self._target, self._say, self._folder = ssh.target, say, SocketFolder()
        self.errors, self.decoder = SshErrors(ssh.target.host, say), Decoder()
        self.expects_beats = False
        self._messages: queue.Queue[Message | None] = queue.Queue(_MAX_QUEUED)
        self._writing, self._is_closed = threading.Lock(), False
        self._forwards: list[str] = []
        theirs = ssh.control_path if may_share else None
        self._is_shared = bool(theirs and through_master(theirs, "-O", "check").returncode == 0)
        if theirs and self._is_shared:  # It has made the user's own forwards already.
            self._control, options = theirs, ["ControlMaster=no", "ClearAllForwardings=yes"]
        elif theirs and ssh.keeps_masters:
            self._control, options = theirs, ["ControlMaster=auto"]
        else:
            self._control = self._folder.socket("ssh").path
            options = [f'ControlPath="{self._control}"', "ControlMaster=yes", "ControlPersist=no"]
        self._is_theirs = self._control == theirs
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        # Ctrl-C is the program's, which may still want to save its work through the tunnel.
        deaf = ["sh", "-c", 'trap "" INT QUIT; exec "$@"', "sh"]
        self._ssh = subprocess.Popen([*deaf, *ssh.command(*options), bootstrap.SHELL], **pipes)
        start_thread(self._read)

    def await_shell(self) -> None:
        host, started = self._target.host, time.monotonic()
        seconds = self._target.timeout_or(LOGIN_SECONDS) + _QUIET_SECONDS
        probed: list[tuple[float, subprocess.CompletedProcess[bytes]]] = []
        logged_in_at, has_probed, has_told = None, False, False
        while (waited := time.monotonic() - started) < seconds:
            with contextlib.suppress(queue.Empty):
                self.next_message(1)
                return
            if waited > _QUIET_SECONDS - 1:
                self.errors.pass_on_all()
            if logged_in_at is None and os.path.exists(self._control):
                logged_in_at = waited
            if logged_in_at is not None and waited - logged_in_at > _SLOW_SHELL_SECONDS:
                if not has_probed:
                    has_probed = True
                    start_thread(lambda: probed.append(self._probe()))
                if probed:
                    self._judge_start_up(*probed[0])
            if self._is_shared and waited > self._target.timeout_or(_STALE_MASTER_SECONDS):
                raise StaleMaster(f"Your open connection to {host} does not answer.")
            if waited > _SLOW_LOGIN_SECONDS and not has_told:
                has_told = True
                what = "the login, or its jump host, has not ended"
                if logged_in_at is not None:
                    what = "its shell's start-up files, such as ~/.bashrc, have not ended"
                self._say(f"Still waiting for {host}: {what}. Check `ssh {host} true`.")
        raise HostUnreachable(
            f"Logging in to {host} took more than {seconds:g} s.",
            f"Check that `ssh {host} true` ends, or give a longer --timeout.",
        )

    def _probe(self) -> tuple[float, subprocess.CompletedProcess[bytes]]:
        """Run the same command with no input, which ends whatever is waiting for some."""
        done = through_master(self._control, "-T", command=bootstrap.SHELL)
        return time.monotonic(), done

    def _judge_start_up(self, ended_at: float, probe: subprocess.CompletedProcess[bytes]) -> None:
        if probe.returncode == 255 or time.monotonic() - ended_at < _SLOW_SHELL_SECONDS:
            return
        has_run = bootstrap.MARK.encode() in probe.stdout
        does = "waits for input" if has_run else "starts another shell, or hides the output"
        raise CannotDeploy(
            f"A start-up file on {self._target.host}, such as ~/.bashrc, {does}.",
            _GUARD.format(host=self._target.host),
        )

    def write(self, data: bytes) -> None:
        assert self._ssh.stdin
        # After a failure, the answer that does not come says why.
        with self._writing, contextlib.suppress(OSError, ValueError):
            write_all(self._ssh.stdin.fileno(), data)

    def has_message(self) -> bool:
        return not self._messages.empty()

    def next_message(self, seconds: float | None = None) -> Message:
        if message := self._messages.get(timeout=seconds):
            return message
        self._messages.put(None)
        raise self.errors.failure(() if self.expects_beats else self.decoder.stray)

    def _read(self) -> None:
        """Take stderr first, so that what ssh said at the login is known before any answer."""
        assert self._ssh.stdout and self._ssh.stderr
        output, errors = self._ssh.stdout, self._ssh.stderr
        with output, errors, selectors.DefaultSelector() as pipes:
            for pipe in (output, errors):
                pipes.register(pipe, selectors.EVENT_READ)
            silent_seconds = 0  # Counted here, so that a sleep or Ctrl-Z is no silence.
            while output in pipes.get_map() and not self._is_closed:
                if not (ready := [key.fileobj for key, _ in pipes.select(1)]):
                    silent_seconds += self.expects_beats
                    if silent_seconds > SILENCE_SECONDS:
                        self._give_up(f"no answer came for {SILENCE_SECONDS} s: it timed out.")
                        break
                    continue
                pipe = errors if errors in ready else output
                if not (data := os.read(pipe.fileno(), 1 << 18)):
                    pipes.unregister(pipe)
                elif pipe is errors:
                    self.errors.feed(data)
                else:
                    silent_seconds = 0
                    if not self._take(data):
                        break
            while (
                pipes.get_map()
                and pipes.select(_LAST_OUTPUT_SECONDS)
                and output not in pipes.get_map()
                and (data := os.read(errors.fileno(), 1 << 16))
            ):
                self.errors.feed(data)
            self._take(b"\n")
            self._put(None)

    def _take(self, data: bytes) -> bool:
        try:
            for message in self.decoder.feed(data):
                if message.kind != "beat":
                    self._put(message)
        except ProtocolError as error:
            self._give_up(str(error))
            return False
        return True

    def _give_up(self, why: str) -> None:
        self.errors.feed(f"\n{why}\n".encode())
        self.decoder = Decoder()
        self._ssh.kill()

    def _put(self, message: Message | None) -> None:
        while True:
            with contextlib.suppress(queue.Full):
                return self._messages.put(message, timeout=1)
            if self._is_closed:  # Nobody reads them any more.
                with contextlib.suppress(queue.Empty):
                    self._messages.get_nowait()

    def forward(self, near: SocketPath, far: Address) -> None:
        self.errors.check_host_key()
        Path(near.path).unlink(missing_ok=True)  # An earlier login may have left this socket.
        ends = f"{near.path}:{far.path if isinstance(far, SocketPath) else far}"
        if self._is_theirs:  # It may still list this forward, from an earlier login.
            through_master(self._control, "-O", "cancel", "-L", ends)
        self._forwards.append(ends)
        done = through_master(self._control, "-O", "forward", "-L", ends)
        if done.returncode != 0:
            said = done.stderr.decode(errors="replace").strip()[-300:]
            raise HostUnreachable(
                f"ssh could not open a tunnel: {said}", "\nCheck that it is OpenSSH's."
            )

    def cancel_forwards(self) -> None:
        """The connections that they carry go on."""
        while self._forwards:
            through_master(self._control, "-O", "cancel", "-L", self._forwards.pop())

    def close(self) -> None:
        self._is_closed = True
        if self._is_theirs:
            self.cancel_forwards()
        self._ssh.terminate()  # So that it restores the terminal, if it is asking for a password.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._ssh.wait(0.3)
        self._ssh.kill()
        self._ssh.wait()
        if self._writing.acquire(timeout=1):
            with contextlib.suppress(OSError):
                assert self._ssh.stdin
                self._ssh.stdin.close()
            self._writing.release()
        self._folder.close()
