"""Processes as the kernel lists them. A process is its id and its start, since ids are reused."""

import collections
import contextlib
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Process:
    pid: int
    start: int
    uid: int
    parent: int = 0
    session: int = 0
    cpu_seconds: float = 0  # With its children that have ended.


class Processes:
    def boot_id(self) -> str:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()

    def find(self, pid: int) -> Process | None:
        try:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            uid = int(Path(f"/proc/{pid}/status").read_bytes().rpartition(b"\nUid:")[2].split()[0])
        except (OSError, IndexError):
            return None
        if (
            fields[0] == b"Z" and int(fields[17]) <= 1
        ):  # With more threads, only its first has ended.
            return None
        cpu_seconds = sum(map(int, fields[11:15])) / _TICKS_PER_SECOND
        return Process(pid, int(fields[19]), uid, int(fields[1]), int(fields[3]), cpu_seconds)

    def birth(self, pid: int) -> str | None:
        """Return what tells a living process from a later one with its id."""
        found = self.find(pid)
        return f"{self.boot_id()}{found.start}" if found else None

    def age_seconds(self, process: Process) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - process.start / _TICKS_PER_SECOND

    def every(self) -> list[Process]:
        return list(
            filter(None, (self.find(int(name)) for name in os.listdir("/proc") if name.isdigit()))
        )

    def is_in(self, process: Process, container: str) -> bool:
        """A rootless engine has no cgroups of version 1. A container's own files still name it."""
        with contextlib.suppress(OSError):
            if container.encode() in Path(f"/proc/{process.pid}/cgroup").read_bytes():
                return True
            mounts = map(
                bytes.split, Path(f"/proc/{process.pid}/mountinfo").read_bytes().splitlines()
            )
            return any(m[4] == b"/etc/hostname" and container.encode() in m[3] for m in mounts)
        return False

    def send(self, process: Process, number: signal.Signals) -> None:
        """A descriptor stays with the process that it was opened on, so check after opening."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = None
            with contextlib.suppress(OSError, AttributeError):  # Kernels before 5.3 have none.
                descriptor = os.pidfd_open(process.pid)
                stack.callback(os.close, descriptor)
            now = self.find(process.pid)
            if now and (now.start, now.uid) == (process.start, process.uid):
                if descriptor is None:
                    os.kill(process.pid, number)
                else:
                    signal.pidfd_send_signal(descriptor, number)


def family(roots: list[Process], every: list[Process]) -> list[Process]:
    """Return these, their descendants, and the members of the sessions that any of them leads."""
    below = collections.defaultdict(list)
    for process in every:
        below[process.parent].append(process)
        below[process.session].append(process)
    found, unvisited = {}, list(roots)
    while unvisited:
        if (process := unvisited.pop()).pid not in found:
            found[process.pid] = process
            unvisited += below[process.pid]
    return list(found.values())
