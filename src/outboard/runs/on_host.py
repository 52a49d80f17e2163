"""Start a task on the GPU's own host: send its project, get its Python, and hand it over."""

import os
import shlex
import socket
from collections.abc import Callable, Container
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from outboard import settings
from outboard.errors import CannotRun
from outboard.process.threads import start_thread
from outboard.remote import deployment
from outboard.remote.environment import check_not_a_login_node, no_driver
from outboard.remote.installation import this_installation
from outboard.remote.login import Login
from outboard.remote.target import Say, Target
from outboard.runs import environment, manifest, packages, records, sending, terminal
from outboard.runs.environment import Python
from outboard.runs.fetching import some_of
from outboard.runs.project import Project
from outboard.runs.records import Ledger, RunRecord
from outboard.runs.task import Gpus, OnHost, Task, label_for

if TYPE_CHECKING:
    from outboard.runs.batch import Jobs

MAX_TRIES = 3  # At sending files that keep changing.
_OUTBOARD = "outboard.cli.main:main"


def _in_background(job: Callable[[], manifest.Contents]) -> Future[manifest.Contents]:
    """Files are read while ssh logs in."""
    future = Future[manifest.Contents]()

    def run() -> None:
        try:
            this_installation()
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)

    start_thread(run)
    return future


class Start:
    """Making one checks all that needs no host. Calling it again after a break is safe."""

    def __init__(self, task: Task, gpus: Gpus, place: OnHost, say: Say) -> None:
        assert isinstance(gpus.source, Target)
        self._task, self._gpus, self._place, self._say = task, gpus, place, say
        self._project = Project.here()
        self.streams = terminal.DETACHED if place.is_detached or gpus.batch else terminal.streams()
        files = self._project.files(place.includes)
        self._check_program(files)
        self._reading = _in_background(lambda: manifest.describe(self._project, files))
        program = label_for(task.words) or os.path.basename(task.words[0].split(" ")[0])
        self.record = RunRecord.new(gpus.source, self._project.root, program)
        self.may_have_started = False

    def _check_program(self, sent: Container[str]) -> None:
        given = self._task.words[0]
        if os.path.isabs(given) or not (given.endswith(".py") or "/" in given):
            return
        path = self._project.path_of(given)
        if path is None:
            raise CannotRun(
                f"{given} is outside the project, {self._project.root}.",
                "Change to a folder that holds it. An absolute path means the host's own file.",
            )
        if (
            os.path.isfile(given)
            and path not in sent
            and self._project.path_of(os.path.realpath(given)) not in sent
        ):
            raise CannotRun(
                f"{given} is ignored, so it would not be sent.",
                f"Add --include {shlex.quote(given)}.",
            )

    def __call__(self, login: Login) -> None:
        name, root = self.record.name, self._project.root
        if self.may_have_started and login.ask("list_runs", [name], False):
            return
        contents = self._reading.result()
        task = self._describe(login, contents.uses_outboard)
        for _ in range(MAX_TRIES):
            files = contents.manifest
            with Ledger.of(root) as ledger:
                ledger.note_sent(files, self.record.started)
            lacking = sending.offer(login, (ledger.id, root.name), name, files)
            for _ in range(2):  # The host may then find that a run has changed its copy.
                sending.send(login, root, files, lacking, self._say)
                self.record.save()
                self.may_have_started = True
                answer = login.ask("start_run", task)
                if not (lacking := answer.get("lacking")):
                    return self._tell(answer, contents.outward_links)
            contents = manifest.describe(self._project, self._project.files(self._place.includes))
        raise CannotRun(
            f"{lacking[0][0]} keeps changing while it is sent.",
            "Stop what writes it, or name it in .gitignore.",
        )

    def _describe(self, login: Login, uses_outboard: bool) -> dict[str, Any]:
        """Return the task as the agent takes it, with all that it needs in place."""
        asked, say = login.target, self._say
        target = deployment.completed(asked, deployment.survey(login).choices)
        jobs = self._jobs(login, target)
        is_leased = not jobs and (target.asks_for_lease or login.ask("uses_leases"))
        if jobs:
            facts = jobs.node_facts(needs_build=not target.remote_python)
        elif (
            not (facts := login.ask("facts", target.device != "cpu"))["driver"]
            and target.device != "cpu"
        ):
            check_not_a_login_node(login, target, facts)
            say(f"Warning: {no_driver(target, facts)} The program gets no GPU.")
        found = packages.Packages("")
        if target.remote_python:
            python = Python(login.ask("inspect", target.remote_python, [])["python"], False)
            if asked.remote_python is None:
                say(
                    f"Using {python.path}, which the host remembers. To have an environment made, "
                    "give --remote-python ''."
                )
        else:
            found = packages.find(self._project.root, self._project.folder, facts["machine"])
            python = environment.for_program(login, target, facts, found, say)
        words = " ".join(self._task.words)
        is_imported = uses_outboard or "rgpu" in words or "outboard" in words
        is_wrapped = bool(is_leased or jobs)
        paths, outboard = self._outboard(login, target, facts, python, is_imported, is_wrapped)
        request = target.lease_words(f"{self.record.program} from {socket.gethostname()}")
        lease = [*outboard, "lease-run", "--", *request] if is_leased else []
        commands = found.commands | {"outboard": _OUTBOARD}
        scripts = {f"bin/{k}": packages.script_for(python.path, v) for k, v in commands.items()}
        own = Gpus(
            None,
            self._gpus.count,
            "cpu" if target.device == "cpu" else None,
            self._gpus.devices,
            self._gpus.imports,
        )
        variables = {settings.OWN_SERVER.name: shlex.join(own.server_options())}
        variables |= {} if is_wrapped else self._mask(target, facts)
        if "terminal" in self.streams and "TERM" in os.environ:
            variables["TERM"] = os.environ["TERM"]
        command, job, site = self._task.command(python.path), None, found.metadata | scripts
        if jobs:
            job = jobs.describe(self.record.name, "program", jobs.running_task())
            command = [*outboard, *jobs.wrapper(), "--", *command]
            site[f"{jobs.site.name}.toml"] = jobs.site_text()
            variables |= jobs.variables(self.record.name)
        return {
            "job": job,
            "command": command,
            "program": self.record.program,
            "folder": self._project.folder,
            "variables": variables | self._task.variables,
            "python": python.path,
            "is_made": python.is_made,
            "paths": paths,
            "roots": found.roots,
            "site": site,
            "lease": lease,
            "streams": self.streams,
            "size": terminal.size(),
            "is_detached": self._place.is_detached,
            "is_fresh": self._place.is_fresh,
        }

    def _outboard(
        self,
        login: Login,
        target: Target,
        facts: Any,
        python: Python,
        is_imported: bool,
        is_wrapped: bool,
    ) -> tuple[list[str], list[str]]:
        """Return what the program gets on its path, and how to run outboard around it."""
        code = this_installation().code.put(login)
        if not (is_imported or is_wrapped):
            return [code], []
        runner, added = environment.for_outboard(login, target, facts, python.path, self._say)
        paths = [code, *(added if is_imported and runner == python.path else ())]
        source = f"import sys; sys.path[:0] = {[code, *added]!r}; import outboard.__main__"
        return paths, [runner, "-EP", "-c", source]

    def _jobs(self, login: Login, target: Target) -> "Jobs | None":
        if not self._gpus.batch:
            return None
        from outboard.runs.batch import Jobs  # Other runs start sooner without it.

        return Jobs(login, target, self._gpus.batch, self._say)

    def _mask(self, target: Target, facts: Any) -> dict[str, str]:
        """With no option, the program sees what it would under ssh."""
        count, (kind, _, first) = self._gpus.count, (target.device or "").partition(":")
        if kind == "cpu":
            return {settings.GPU_MASK: ""}
        if not (first or count) or not facts["driver"]:
            return {}
        free = facts["free_by_gpu"]
        every = list(free) or list(map(str, range(len(facts["capabilities"]))))
        if facts["mask"] is not None:
            every = [name for name in facts["mask"].split(",") if name]
        every = every[int(first) :] if first else sorted(every, key=lambda gpu: -free.get(gpu, 0))
        if len(every) < (count or 1):
            raise CannotRun(
                f"{target.host} has {len(every)} such GPU(s), and {count or 1} are asked for.",
                "Correct --gpus or --device.",
            )
        return {settings.GPU_MASK: ",".join(every[: count or 1])}

    def _tell(self, answer: dict[str, Any], outward_links: list[str]) -> None:
        if outward_links:
            self._say(
                "These links lead out of the project, so on the host they mean its own files. "
                f"--include sends what one leads to.{some_of(outward_links)}"
            )
        for name in answer.get("forgotten", ()):
            records.forget(name)
        root = self._project.root
        only_there = [path for path in answer.get("found", ()) if not os.path.lexists(root / path)]
        if theirs := [*answer.get("newer", ()), *only_there]:
            self._say(
                "The run finds these as earlier runs left them, and not as they are here. --fresh "
                f"starts without them.{some_of(theirs)}"
            )
        if missed := answer.get("missed"):
            self._say(f"It starts without these, which another run is changing:{some_of(missed)}")
