"""A run's batch job, from the laptop: its script, its kind of node, and its wait in the queue."""

import contextlib
import dataclasses
import secrets
import shlex
import time
from collections.abc import Iterator, Sequence
from typing import Any

from outboard import settings
from outboard.errors import BadSetting, CannotRun, HostUnreachable, OutboardError
from outboard.process.children import Outcome
from outboard.remote.agent.base import READ_SOURCE
from outboard.remote.agent.jobs import OVER, QUEUED
from outboard.remote.installation import digest_of
from outboard.remote.login import Login
from outboard.remote.target import Say, Target
from outboard.runs.task import Batch
from outboard.schedulers import asking, queue, sites, writing

LOOK_SECONDS = 120  # The time limit of the job that only looks at a node.
POLL_SECONDS = 3
_LONGEST_PAUSE_SECONDS = 60


@contextlib.contextmanager
def asking_through(login: Login, scheduler: str) -> Iterator[None]:
    def run(words: Sequence[str], seconds: float) -> Outcome:
        return Outcome(*login.ask("ask_scheduler", list(words), seconds))

    with asking.elsewhere(scheduler, run):
        yield


def why_it_waits(login: Login, name: str, job: str) -> str | None:
    with asking_through(login, login.ask("scheduler_of", name)):
        try:
            status = queue.why(job)
        except HostUnreachable:
            raise
        except OutboardError:
            return None
    return " ".join(queue.lines_of(status)) if status.is_waiting else None


class Waiting:
    """Says why a job waits, whenever that changes. The scheduler is asked ever less often."""

    def __init__(self, name: str, say: Say) -> None:
        self._name, self._say, self._said = name, say, ""
        self._since = self._asked_at = time.monotonic()

    def tell(self, login: Login, job: str) -> None:
        pause = min(1.5 + (self._asked_at - self._since) / 2, _LONGEST_PAUSE_SECONDS)
        if time.monotonic() - self._asked_at >= pause:
            self._asked_at = time.monotonic()
            if (text := why_it_waits(login, self._name, job)) and text != self._said:
                self._say(text)
                self._said = text


class Jobs:
    """Writes the jobs of one run. Making it checks all that can be, before any is submitted."""

    def __init__(self, login: Login, target: Target, batch: Batch, say: Say) -> None:
        self._login, self._target, self._batch, self._say = login, target, batch, say
        self.facts = login.ask("facts", False)
        if batch.scheduler not in self.facts["schedulers"]:
            found = next(iter(self.facts["schedulers"]), None)
            raise CannotRun(
                f"{target.host} has {found or 'no scheduler'}, not {batch.scheduler}.",
                f"Give --scheduler {found}."
                if found
                else f"Check that `ssh {target.host} which sbatch qsub` finds it.",
            )
        self.site = self._site()
        request = batch.request
        with asking_through(login, batch.scheduler):
            cores = request.cores_per_rank or writing.cores_for_rank(self.site, request)
        self.request = dataclasses.replace(request, cores_per_rank=cores)
        writing.check_request(self.site, self.request)

    def _site(self) -> sites.Site:
        if self._batch.site:
            site = sites.load(self._batch.site)
        else:
            variables = self._login.ask("login_variables", sites.telling_variables())
            site = sites.find_site(variables) or sites.load(self._batch.scheduler)
        if site.scheduler != self._batch.scheduler:
            raise BadSetting(f"{site.name} has {site.scheduler}.", "Correct --scheduler or --site.")
        return site

    def folder_of(self, name: str) -> str:
        return f"{self.facts['folder']}/jobs/{name}"

    def describe(self, name: str, kind: str, body: Sequence[str], **changes: Any) -> dict[str, Any]:
        """Return a job as the agent takes it."""
        request, folder = dataclasses.replace(self.request, **changes), self.folder_of(name)
        start = [f"cd {shlex.quote(folder)}"]
        start.append(f"export {settings.JOB_ID_FILE.name}={shlex.quote(f'{folder}/id')}")
        script = writing.script(self.site, request, name, self._batch.modules, [], [*start, *body])
        return {"scheduler": self.site.scheduler, "kind": kind, "script": script}

    def running_task(self) -> list[str]:
        """Return lines that run the job's `task`, in the login's Python if the node has it."""
        return [
            f"python={shlex.quote(self.facts['python'])}",
            '"$python" -c "" 2>/dev/null || python=python3',
            f'exec "$python" -IXutf8 -c {shlex.quote(READ_SOURCE)} <task',
        ]

    def wrapper(self) -> list[str]:
        """Return the command of outboard's that a program runs under."""
        if self.request.nodes:
            return ["launch", *writing.launch_options(self.request)]
        return ["node-run", f"--requeue={self.request.requeues}"]

    def site_text(self) -> str:
        return sites.text_of(self.site, self._batch.site)

    def variables(self, name: str) -> dict[str, str]:
        """Return those of a program. The site's profile goes with it: the host may lack it."""
        site = f"{self.facts['folder']}/runs/{name}/site/{self.site.name}.toml"
        # Without the second, srun keeps a first Ctrl-C to itself.
        return {settings.SITE.name: site, "SLURM_DISABLE_STATUS": "1"}

    def node_facts(self, needs_build: bool) -> dict[str, Any]:
        """Return the login host's facts, with the nodes' driver and GPUs if torch must fit them."""
        if self._target.device == "cpu" or not needs_build:
            return dict(self.facts)
        request = self.request
        kind = digest_of([self.site.name, request.queue, request.gpu_type, request.directives])
        node = self._login.ask("node_facts", kind) or self._look_at_a_node(kind)
        if node["machine"] != self.facts["machine"]:
            raise CannotRun(
                f"The nodes are {node['machine']}, and {self._target.host}, where torch would be "
                f"installed, is {self.facts['machine']}.",
                "Use a login host of the nodes' kind, or name their Python with --remote-python.",
            )
        return dict(self.facts) | {name: node[name] for name in ("driver", "capabilities")}

    def _look_at_a_node(self, kind: str) -> Any:
        self._say("A short job first looks at a node, to choose its build of torch. That is kept.")
        name, login = f"look-{secrets.token_hex(3)}", self._login
        small = {"nodes": 1, "gpus_per_node": 1, "cores_per_rank": 1, "ram_bytes": None}
        body = ["uname -m", *self.running_task()]
        described = self.describe(name, "look", body, **small, seconds=LOOK_SECONDS, requeues=None)
        login.ask("look_at_node", name, described, kind)
        waiting, seen = Waiting(name, self._say), None
        try:
            while (view := login.ask("await_change", name, seen, POLL_SECONDS))["mark"][1] != OVER:
                if (seen := view["mark"])[1] == QUEUED:
                    waiting.tell(login, seen[0])
        finally:
            end_job(login, name, self._say)
        if node := login.ask("node_facts", kind):
            return node
        raise CannotRun(
            f"The job found no working NVIDIA driver on its node. It printed:\n{view['log']}",
            "\nName a --queue that has GPUs, or a Python that has torch with --remote-python.",
        )


def end_job(login: Login, name: str, say: Say) -> None:
    """Ctrl-C may have left a request unanswered, so this takes a login of its own if need be."""
    try:
        with contextlib.ExitStack() as stack:
            if not login.is_idle():
                login = stack.enter_context(contextlib.closing(Login(login.target, say)))
            login.ask("remove_job", name)
    except OutboardError as error:
        say(f"The job could not be cancelled, and ends by itself within minutes. {error}")
