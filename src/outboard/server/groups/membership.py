"""The groups that a session is in, and what happens when one of their ranks goes.

A collective runs in its turn, like any operation. Gloo's blocks the session, and fails if a rank
has gone. NCCL's would leave wrong values if it were stopped, so there the session ends.
"""

import collections
import concurrent.futures
import datetime
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from outboard.server.backends.base import Backend
from outboard.server.groups import collectives
from outboard.server.groups.meeting import Meeting
from outboard.wire import groups, messages, plans

T = TypeVar("T")

_LOOK_SECONDS = 0.25
_LAST_MESSAGE_SECONDS = 3  # What a rank sent just before it left may still be on its way.
Need = int | frozenset[int]  # A collective's place in the group's order, or the peers of messages.


class _Group:
    def __init__(self, joined: groups.JoinGroup) -> None:
        self.joined, self.size = joined, len(joined.world_ranks)
        self.meeting = Meeting(joined.name)
        self.real: Any = None
        self.started = self.finished = 0
        self.problem = ""  # Why it can be used no more.
        self.sends: list[concurrent.futures.Future[Any]] = []
        # For NCCL: what is being started, and what the GPU has yet to finish.
        self.starting: Need | None = None
        self.running: collections.deque[tuple[Need, Any]] = collections.deque()
        self._missed_at: dict[int, float] = {}
        if self.size > 1:
            self.meeting.enter(joined.rank)

    def missing(self, need: Need) -> str:
        """Name a rank that has gone, and without which this cannot end."""
        for rank, known_as in enumerate(self.joined.world_ranks):
            is_needed = rank != self.joined.rank and (isinstance(need, int) or rank in need)
            if not is_needed or (gone := self.meeting.gone(rank)) is None:
                continue
            missed_at = self._missed_at.setdefault(rank, time.monotonic())
            if (
                gone.collectives < need
                if isinstance(need, int)
                else time.monotonic() - missed_at > _LAST_MESSAGE_SECONDS
            ):
                return f"rank {known_as} has left the group: {gone.reason}"
        return ""

    def form(self, device: torch.device) -> None:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        rank, timeout = self.joined.rank, datetime.timedelta(seconds=self.joined.timeout_seconds)
        store = dist.FileStore(str(self.meeting.store), -1) if self.size > 1 else dist.HashStore()
        store.set_timeout(timeout)
        kinds = dist.ProcessGroup.BackendType
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            kind, made = kinds.NCCL, dist.ProcessGroupNCCL(store, rank, self.size, options)
        else:
            kind, made = kinds.GLOO, dist.ProcessGroupGloo(store, rank, self.size, timeout)  # type: ignore[assignment]
        real = dist.ProcessGroup(store, rank, self.size)
        real._set_default_backend(kind)
        real._register_backend(torch.device(device.type), kind, made)
        self.real = real

    def leave(self, reason: str) -> None:
        self.problem = self.problem or reason
        if self.size > 1:
            self.meeting.note_gone(self.joined.rank, self.finished, reason)
            self.meeting.tidy(self.size)


def _in_thread(job: Callable[[], T]) -> "concurrent.futures.Future[T]":
    """One that never ends must not hold up the next, as it would in a pool."""
    done = concurrent.futures.Future[T]()

    def run() -> None:
        try:
            with torch.inference_mode():  # As the session's own thread is.
                done.set_result(job())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return done


class Groups:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._is_watched = backend, False
        self._groups: dict[int, _Group] = {}
        self._left: list[_Group] = []  # To destroy one could wait for ranks that have gone.
        self.end_session: Callable[[str], NoReturn] | None = None

    def has_peers(self) -> bool:
        return any(group.size > 1 for group in list(self._groups.values()))

    def save(self) -> list[groups.JoinGroup]:
        return [group.joined for group in self._groups.values()]

    def perform(self, command: groups.GroupCommand) -> None:
        if isinstance(command, groups.JoinGroup):
            self._groups[command.number] = _Group(command)
        elif group := self._groups.get(command.number):
            self._leave(group, "it has destroyed its process group")

    def leave_all(self) -> None:
        for group in list(self._groups.values()):
            self._leave(group, "its program has ended")

    def _leave(self, group: _Group, reason: str) -> None:
        concurrent.futures.wait(group.sends, 0 if group.problem else _LAST_MESSAGE_SECONDS)
        if group.running:
            self._backend.synchronize()
        group.leave(reason)
        del self._groups[group.joined.number]
        if group.problem != reason or not all(send.done() for send in group.sends):
            self._left.append(group)

    def drop_out(self, operation: plans.Operation, failure: messages.Failure) -> None:
        """A rank that skipped a collective would pair its next one with the others' last."""
        number = operation.arguments[0]
        group = self._groups.get(number.value) if isinstance(number, plans.Constant) else None
        if group and group.size > 1 and not group.problem:
            own = group.joined.world_ranks[group.joined.rank]
            group.leave(f"{failure.operation} failed on rank {own}: {failure.text[:500]}")

    def run(self, number: int, name: str, read: Any, written: Any, numbers: Sequence[int]) -> None:
        group, device = self._groups[number], [*read, *written][0].device
        if group.problem:
            raise RuntimeError(f"the process group is broken: {group.problem}")
        is_message = name == collectives.SEND_AND_RECEIVE
        group.started += not is_message
        need: Need = frozenset(numbers[::2]) if is_message else group.started

        def start() -> tuple[list[Any], list[Any]]:
            if is_message:
                return collectives.send_and_receive(group.real, read, written, *numbers)
            return [], [collectives.STARTS[name](group.real, read, written, *numbers)]

        if device.type == "cuda":
            self._run_on_gpu(group, need, device, start)
        else:
            if group.real is None:
                self._await(group, max(group.started, 1), _in_thread(lambda: group.form(device)))
            sends, rest = start()
            group.sends = [send for send in group.sends if not send.done()]
            group.sends += [_in_thread(send.wait) for send in sends]
            for work in rest:
                self._await(group, need, _in_thread(work.wait))
        group.finished = group.started

    def _await(self, group: _Group, need: Need, done: "concurrent.futures.Future[Any]") -> None:
        while not concurrent.futures.wait([done], _LOOK_SECONDS).done:
            if missing := group.missing(need):
                raise RuntimeError(missing)
        if error := done.exception():  # Gloo names only an address.
            until = time.monotonic() + (1 if isinstance(need, int) else _LAST_MESSAGE_SECONDS + 1)
            while not (missing := group.missing(need)) and time.monotonic() < until:
                time.sleep(0.05)
            raise RuntimeError(missing or str(error))

    def _run_on_gpu(
        self, group: _Group, need: Need, device: torch.device, start: Callable[[], Any]
    ) -> None:
        if group.size > 1 and not self._is_watched:
            self._is_watched = True
            _in_thread(self._watch)
        group.starting = need
        try:
            with torch.cuda.device(device):
                if group.real is None:
                    group.form(device)
                sends, rest = start()
                for work in rest:
                    work.wait()  # It is the stream that waits.
        finally:
            group.starting = None
        if group.size > 1 and not self._backend.is_capturing:
            group.running.extend((need, work) for work in (*sends, *rest))

    def _watch(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            for group in list(self._groups.values()):
                while group.running and not self._backend.is_capturing:
                    if not group.running[0][1].is_completed():
                        break
                    group.running.popleft()
                need = group.running[0][0] if group.running else group.starting
                if need is not None and (missing := group.missing(need)) and self.end_session:
                    self.end_session(f"a collective cannot end, since {missing}")
