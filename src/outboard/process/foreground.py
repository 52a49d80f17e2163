"""Run a program as a child, so that it behaves as if the user had started it."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence

from outboard.process.threads import start_thread

_PASSED_ON = {
    *(signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2),
}
_FROM_KEYS = {signal.SIGINT, signal.SIGQUIT}


def run_program(
    command: Sequence[str],
    variables: Mapping[str, str],
    say: Callable[[str], None],
    outputs: tuple[int | None, int | None] = (None, None),
    on_start: Callable[[int], None] = lambda pid: None,
    on_signal: Callable[[int, int], bool] = lambda pid, number: False,
    before_exec: Callable[[int], object] | None = None,
    stdin: int | None = None,
) -> int:
    """Return the exit code as a shell gives it. Each signal reaches the program once.

    Threads that `on_start` starts take no signals. `before_exec` gets the child's id, and the
    program starts only once that call has returned. `on_signal` returns True for a signal that it
    has passed on itself.
    """
    # At a terminal the program shares our process group, so that it can read the keyboard and
    # gets Ctrl-C directly. Elsewhere it has its own, or a signal to the group would come twice.
    at_terminal = _has_terminal()
    # Commands from our own environment, such as python, work though it is not activated.
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    watched = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, lambda *_: None)  # macOS drops a signal that is ignored.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, watched)

    gate = _Gate(before_exec) if before_exec else None

    def prepare() -> None:
        if gate:
            gate.wait_in_child()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    try:
        with gate or contextlib.nullcontext():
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
    if gate and gate.error:
        child.wait()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        raise gate.error
    on_start(child.pid)
    while child.poll() is None:
        number, is_from_process = _next_signal(watched)
        if number == signal.SIGCHLD or on_signal(child.pid, number):
            continue
        with contextlib.suppress(ProcessLookupError):
            if not at_terminal:
                os.killpg(child.pid, number)
            elif is_from_process or number not in _FROM_KEYS:
                child.send_signal(number)
    for number in signal.sigpending() & _PASSED_ON:  # These were meant for the ended program.
        on_signal(child.pid, signal.sigwait({number}))
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


class _Gate:
    """Holds a child between fork and exec, while a thread of the parent acts on its id.

    The child itself only uses two pipes. Anything more could need a lock that another thread held
    at the fork.
    """

    def __init__(self, action: Callable[[int], object]) -> None:
        self.error: Exception | None = None
        self._action = action
        self._id_reader, self._id_writer = os.pipe()
        self._go_reader, self._go_writer = os.pipe()

    def __enter__(self) -> None:
        self._thread = start_thread(self._act)

    def __exit__(self, *_: object) -> None:
        os.close(self._id_writer)  # Wakes the thread, if no child was made.
        self._thread.join()
        os.close(self._id_reader)
        os.close(self._go_reader)

    def _act(self) -> None:
        try:
            if pid := os.read(self._id_reader, 32):
                self._action(int(pid))
                os.write(self._go_writer, b"1")
        except Exception as error:
            self.error = error
        finally:
            os.close(self._go_writer)

    def wait_in_child(self) -> None:
        os.close(self._go_writer)
        os.write(self._id_writer, b"%d" % os.getpid())
        if not os.read(self._go_reader, 1):  # The action failed, or the parent died.
            os._exit(1)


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
