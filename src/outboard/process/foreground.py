"""Run a program as a child, so that it behaves as if the user had started it."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from outboard.cli.output import say
from outboard.errors import OutboardError

_PASSED_ON = {
    *(signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2),
}
_FROM_KEYS = {signal.SIGINT, signal.SIGQUIT}


Program = Annotated[
    list[str],
    typer.Argument(
        metavar="SCRIPT",
        help="A .py file or, after --, any command; then its arguments.",
        show_default=False,
    ),
]


def command_for(program: list[str]) -> list[str]:
    if not program[0].endswith(".py"):
        return program
    if not Path(program[0]).is_file():
        raise typer.BadParameter(f"there is no script {program[0]!r} in {os.getcwd()}.")
    return [sys.executable, "--", *program]


def run_program(
    command: Sequence[str],
    variables: Mapping[str, str],
    outputs: tuple[int | None, int | None] = (None, None),
    on_start: Callable[[int], None] = lambda pid: None,
    on_signal: Callable[[int], None] = lambda number: None,
    before_exec: Callable[[], object] = lambda: None,
    stdin: int | None = None,
) -> int:
    """Return the exit code as a shell gives it. Each signal reaches the program once.

    Threads that `on_start` starts take no signals. `before_exec` runs in the child.
    """
    # At a terminal the program shares our process group, so that it can read the keyboard and
    # gets Ctrl-C directly. Elsewhere it has its own, or a signal to the group would come twice.
    at_terminal = _has_terminal()
    # Commands from our own environment, such as python, work though it is not activated.
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    watched = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, lambda *_: None)  # macOS drops a signal that is ignored.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, watched)

    def prepare() -> None:
        try:
            before_exec()
        except OutboardError as error:
            say(str(error))
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    try:
        child = subprocess.Popen(
            command,
            env={**os.environ, "PATH": path, **variables},
            stdin=stdin,
            stdout=outputs[0],
            stderr=outputs[1],
            close_fds=False,
            process_group=None if at_terminal else 0,
            preexec_fn=prepare,
        )
    except OSError as error:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        say(f"Cannot run {command[0]!r}: {error.strerror}. Give a .py file, or a command on PATH.")
        return 127 if isinstance(error, FileNotFoundError) else 126
    on_start(child.pid)
    while child.poll() is None:
        number, is_from_process = _next_signal(watched)
        if number == signal.SIGCHLD:
            continue
        on_signal(number)
        with contextlib.suppress(ProcessLookupError):
            if not at_terminal:
                os.killpg(child.pid, number)
            elif is_from_process or number not in _FROM_KEYS:
                child.send_signal(number)
    for number in signal.sigpending() & _PASSED_ON:  # They were for the program, which has ended.
        on_signal(signal.sigwait({number}))
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _next_signal(watched: set[signal.Signals]) -> tuple[int, bool]:
    """Return a signal, and whether it is known to come from a process and not the terminal."""
    if sys.platform == "darwin":
        return signal.sigwait(watched), False
    found = signal.sigwaitinfo(watched)
    return found.si_signo, found.si_pid != 0
