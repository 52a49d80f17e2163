"""A private socket that leads to a server in a batch job, and to the next job's when that ends.

While no job serves, a standby answers there that one is coming, so a program waits without limit.
"""

import contextlib
import os
import shlex
import threading
from pathlib import Path

from outboard import parked, settings
from outboard.errors import CannotDeploy, CannotRun, HostUnreachable, OutboardError
from outboard.process.threads import start_thread
from outboard.remote import checks, deployment
from outboard.remote.agent.jobs import OVER, QUEUED
from outboard.remote.dial import end_session
from outboard.remote.login import Login
from outboard.remote.reconnecting import Link
from outboard.remote.sockets import SocketFolder
from outboard.remote.standby import NEW_SESSION, Standby
from outboard.remote.target import Say, Target
from outboard.runs import batch, records
from outboard.runs.records import RunRecord
from outboard.runs.task import Batch
from outboard.wire.address import SocketPath
from outboard.wire.handshake import Refusal

SERVING = "serving"
_CLOSING_SECONDS = 5
_REFUSED_PAUSE_SECONDS = 20


class JobTunnel:
    def __init__(self, target: Target, asked: Batch, program: str, say: Say) -> None:
        """Return once the job's server answers."""
        self._say, self._is_closed = say, threading.Event()
        self._record = RunRecord.new(target, Path.cwd(), program)
        self._name, self._token, self._is_submitted = self._record.name, "", False
        self._link, self._folder = Link(target, say, may_install=True), SocketFolder()
        self._address, self._thread = self._folder.socket("server"), None
        self._standby: Standby | None = None
        try:
            self._submit(self._link.login, asked)
            self._link.persist(self._await_server)
        except BaseException:
            self.close()
            raise
        self._thread = start_thread(self._keep)

    @property
    def variables(self) -> dict[str, str]:
        return {settings.OPSERVER.name: str(self._address), settings.TOKEN.name: self._token}

    def _submit(self, login: Login, asked: Batch) -> None:
        target = deployment.completed(login.target, deployment.survey(login).choices)
        self.is_test_mode = target.device == "cpu"
        jobs = batch.Jobs(login, target, asked, self._say)
        record, arguments, paths = deployment.prepare_for_nodes(
            login, target, jobs.node_facts, self._say
        )
        python, requeues = record["python"], str(asked.request.requeues)
        outboard = [python, "-P", "-m", "outboard"]
        server = [*outboard, *arguments, f"--devices={target.gpus}"]
        holder = [*outboard, "node-server", "--", jobs.folder_of(self._name), requeues, *server]
        body = [
            f"export PYTHONPATH={shlex.quote(':'.join(paths))} PYTHONUNBUFFERED=1",
            f'export PATH={shlex.quote(os.path.dirname(python))}:"$PATH"',
            f"exec {shlex.join(holder)}",
        ]
        described = jobs.describe(self._name, "server", body)
        self._record.save()
        self._is_submitted = True
        self._token = login.ask("start_job_server", self._name, described, python, paths)

    def _await_server(self, login: Login) -> None:
        waiting, seen = batch.Waiting(self._name, self._say), None
        while not seen or seen[1] != SERVING:
            view = login.ask("await_change", self._name, seen, batch.POLL_SECONDS / 2)
            if not seen:
                self._say(f"Submitted job {view['mark'][0]} on {login.target.host}.")
            if (seen := view["mark"])[1] == QUEUED:
                waiting.tell(login, seen[0])
            elif seen[1] == OVER:
                said = "\n".join(view["log"].splitlines()[-24:]) or "It printed nothing."
                raise CannotRun(f"Job {seen[0]} ended before its server had started:\n{said}")
        self._forward(login)
        try:
            checks.check_tunnel(self._address, self._token)
        except CannotDeploy:
            if problem := login.ask("relay_problem", self._name):
                raise CannotRun(
                    f"The job's node cannot be reached from {login.target.host}: {problem}",
                    "\n--on-host needs no way there.",
                ) from None
            raise

    def _forward(self, login: Login) -> None:
        login.forward(self._address, SocketPath(login.ask("relay_socket", self._name)))
        standby, self._standby = self._standby, None
        if standby:
            standby.close()
            while not standby.ended.empty():
                end_session(self._address, self._token, standby.ended.get()[0], _CLOSING_SECONDS)

    def _stand_by(self, problem: str) -> Standby:
        if self._standby is None:
            self._standby = Standby(self._address, self._token)
            self._standby.listen()
        self._standby.problem = problem
        return self._standby

    def _keep(self) -> None:
        is_forwarded = True

        def follow(login: Login) -> None:
            nonlocal is_forwarded
            try:
                self._follow(login, is_forwarded)
            except HostUnreachable:
                is_forwarded = False
                if not self._is_closed.is_set():
                    self._stand_by(f"The tunnel to {login.target.host} is down.")
                    raise

        while not self._is_closed.is_set():
            try:
                self._link.persist(follow)
            except (OutboardError, OSError) as error:  # Logins are refused, or the job is removed.
                if self._is_closed.wait(_REFUSED_PAUSE_SECONDS if self._standby else 0):
                    return
                standby, is_forwarded = self._stand_by(str(error)), False
                while not (standby.wanted() or self._is_closed.wait(0.5)):
                    pass

    def _follow(self, login: Login, is_forwarded: bool) -> None:
        waiting, seen = batch.Waiting(self._name, self._say), None
        while not self._is_closed.is_set():
            seconds = batch.POLL_SECONDS if is_forwarded else 0.5
            before, seen = seen, login.ask("await_change", self._name, seen, seconds)["mark"]
            if self._is_closed.is_set():
                return
            if seen[1] == SERVING:
                if not is_forwarded:
                    self._forward(login)
                    self._say(f"Job {seen[0]} serves this program again.")
                is_forwarded = True
                continue
            if is_forwarded:
                login.cancel_forwards()
                waiting, is_forwarded = batch.Waiting(self._name, self._say), False
            self._answer_for_sessions(login, self._stand_by(""), seen[1] == OVER)
            if seen[1] == QUEUED:
                waiting.tell(login, seen[0])
            elif seen[1] == OVER and seen != before:
                self._say(
                    f"Job {seen[0]} has ended. At its next use of the GPU, the program waits for "
                    f"another. To submit one: outboard runs resubmit {self._name}"
                )

    def _answer_for_sessions(self, login: Login, standby: Standby, is_over: bool) -> None:
        while not standby.ended.empty():
            name, is_deleted = standby.ended.get()
            login.ask("delete_parked", parked.key_of(self._token, name))
            is_deleted.set()
        for name in set(standby.wanted() if is_over else ()) - {NEW_SESSION}:
            if loss := login.ask("why_lost", parked.key_of(self._token, name)):
                standby.refusals[name] = Refusal(loss, "")

    def close(self) -> None:
        self._is_closed.set()
        if self._thread:
            self._link.login.notify("interrupt")
            self._thread.join(_CLOSING_SECONDS)
        if self._standby:
            self._standby.close()
        if self._is_submitted:
            batch.end_job(self._link.login, self._name, self._say)
            records.forget(self._name)
        with contextlib.closing(self._folder):
            self._link.close()
