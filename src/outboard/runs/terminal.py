"""This command's own streams, as a program on a host should find them."""

import contextlib
import os
import termios
from collections.abc import Iterator

DETACHED = ["none", "pipe", "pipe"]


def streams() -> list[str]:
    """Say what the supervisor should give the program as stdin, stdout and stderr."""
    kinds = ["terminal" if os.isatty(number) else "pipe" for number in range(3)]
    if "terminal" not in kinds[1:] or not is_in_front():
        kinds[0] = "pipe"
    with contextlib.suppress(OSError):
        if kinds[2] == "pipe" and os.path.sameopenfile(1, 2):  # One stream keeps their order.
            kinds[2] = "stdout"
    return kinds


def size() -> list[int]:
    for number in (1, 2):
        with contextlib.suppress(termios.error):
            return list(termios.tcgetwinsize(number))
    return [24, 80]


def is_in_front() -> bool:
    """A job in the background is stopped if it reads its terminal."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True


class Keyboard:
    """Passes keys on one by one. The host's terminal echoes and edits, and this one signals."""

    def __init__(self, is_wanted: bool) -> None:
        self._is_wanted = is_wanted and os.isatty(0)
        self._usual: list[object] | None = None

    def take(self) -> None:
        if self._is_wanted and self._usual is None and is_in_front():
            with contextlib.suppress(termios.error):
                self._usual, mode = termios.tcgetattr(0), termios.tcgetattr(0)
                mode[0] &= ~(termios.ICRNL | termios.IXON)
                mode[3] &= ~(termios.ICANON | termios.ECHO | termios.IEXTEN)
                mode[6][termios.VMIN], mode[6][termios.VTIME] = 1, 0
                termios.tcsetattr(0, termios.TCSANOW, mode)

    def give_back(self) -> None:
        usual, self._usual = self._usual, None
        if usual is not None:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, usual)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        self.take()
        try:
            yield
        finally:
            self.give_back()
