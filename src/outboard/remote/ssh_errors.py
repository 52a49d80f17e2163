"""What comes on ssh's stderr: its warnings, why it failed, and whether it trusts the host."""

import collections
import re
from collections.abc import Iterable

from outboard.errors import HostUnreachable
from outboard.remote.target import Say

MAX_LINES, MAX_LINE_BYTES = 100, 2000
# After either, an ssh that was told to be lax logs in, but forwards nothing.
_DISTRUST = re.compile("REMOTE HOST IDENTIFICATION HAS CHANGED|REVOKED HOST KEY DETECTED")
_CHECK_KEY = "Run `ssh {host}` once, and check the host's key."
_REFUSAL = "Permission denied|Too many authentication"
_ADVICE = (
    (_REFUSAL, "Check the user's name, and the key (-i)."),
    ("Host key verification", _CHECK_KEY),
    (
        "support PTY",
        'This address serves only terminals. On RunPod, use the pod\'s "SSH over exposed TCP".',
    ),
    ("login as the user", "Put that user's name before the host's, as in ubuntu@{host}."),
    ("assword (has )?expired", "Run `ssh {host}`, and change the password."),
    ("Can't open user config|Bad configuration|Bad owner", "Correct that file of ssh's."),
    ("Could not resolve", "Check the name, and your network or VPN."),
    (
        "refused|timed out|No route|unreachable",
        "Check that the host is up, the port (--ssh-port), and your network or VPN.",
    ),
    (
        "",
        "Check that `ssh {host} echo ok` prints ok. If it does not, a start-up file there, such as "
        "~/.bashrc, or a rule of the host's allows no commands.",
    ),
)


class HostKeyChanged(HostUnreachable):
    """The host's key is not the one that the user knows, or has been revoked."""


class LoginRefused(HostUnreachable):
    """The host did not accept the user's key or password."""


class SshErrors:
    def __init__(self, host: str, say: Say) -> None:
        self._host, self._say = host, say
        self._lines: collections.deque[str] = collections.deque(maxlen=MAX_LINES)
        self._unfinished, self._is_distrusted = b"", False

    def feed(self, data: bytes) -> None:
        *lines, self._unfinished = (self._unfinished[:MAX_LINE_BYTES] + data).split(b"\n")
        for line in (each[:MAX_LINE_BYTES].decode(errors="replace") for each in lines):
            self._is_distrusted |= bool(_DISTRUST.search(line))
            if line.strip() and not re.match(r"debug\d: ", line):
                self._lines.append(line)

    def _take(self) -> list[str]:
        return [self._lines.popleft() for _ in range(len(self._lines))]

    def pass_on_all(self) -> None:
        self._pass_on(self._take())

    def pass_on_warnings(self) -> None:
        """Only ssh's own messages end with a carriage return, and not those of login scripts."""
        lines = self._take()
        own = [number for number, line in enumerate(lines) if line.endswith("\r")]
        self._pass_on(lines[own[0] : own[-1] + 1] if own else [])

    def _pass_on(self, lines: list[str]) -> None:
        for line in lines:
            self._say(line.strip())

    def check_host_key(self) -> None:
        if self._is_distrusted:
            raise HostKeyChanged(
                f"The host key of {self._host} has changed or is revoked, so ssh allows no tunnel.",
                "If the machine was replaced, remove its old key as ssh says above. If not, "
                "someone may be listening in.",
            )

    def failure(self, printed: Iterable[str] = ()) -> HostUnreachable:
        """`printed` has the last lines of stdout, where a host may give its refusal."""
        self.feed(b"\n")
        lines = self._take()
        self._pass_on(lines[:-4] if self._is_distrusted else [])
        said = "\n".join(line.strip() for line in (*printed, *lines[-4:]))
        advice = next(advice for pattern, advice in _ADVICE if re.search(pattern, said))
        kind = LoginRefused if re.search(_REFUSAL, said) else HostUnreachable
        return (HostKeyChanged if self._is_distrusted else kind)(
            f"ssh to {self._host} failed: {said or 'the connection closed.'}",
            "\n" + (_CHECK_KEY if self._is_distrusted else advice).format(host=self._host),
        )
