"""Runs on hosts, from their start to their removal: what `run --on-host` and `runs` do."""

import contextlib
import functools
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from outboard import settings
from outboard.errors import CannotDeploy, CannotRun, HostUnreachable, OutboardError
from outboard.remote.agent.runs.records import ACTIVE, LOST, NAME, QUEUED, STOPPED
from outboard.remote.login import Login
from outboard.remote.reconnecting import Link
from outboard.remote.target import Say, Target
from outboard.runs import records
from outboard.runs.attaching import Attachment, Follower, Left
from outboard.runs.fetching import Fetch, drafts_of, some_of
from outboard.runs.on_host import Start
from outboard.runs.records import RunRecord
from outboard.runs.task import Ending, Gpus, OnHost, Task

if TYPE_CHECKING:
    from outboard.explain.explanations import Explanation

START_SECONDS = 60  # For a detached run to get its lease, or be refused.
_QUEUE_PAUSE_SECONDS = 0.3
View = dict[str, Any]  # A run as its host sees it: `view_of` in the agent.


def start(task: Task, gpus: Gpus, place: OnHost, say: Say) -> Ending:
    assert isinstance(gpus.source, Target)
    starting = Start(task, gpus, place, say)
    record, name = starting.record, starting.record.name
    with contextlib.closing(Link(gpus.source, say, may_install=True)) as link:
        try:
            link.persist(starting, settings.RECONNECT_SECONDS.read())
        except (HostUnreachable, KeyboardInterrupt):
            if starting.may_have_started:
                say(f"The run may have started. See: outboard runs list {name}")
            raise
        except OutboardError:
            records.forget(name)
            raise
        if gpus.batch:
            (view,) = link.persist(lambda login: login.ask("list_runs", [name], False))
            say(f"Submitted job {view['job']} on {record.target.host}.")
        if place.is_detached:
            seconds = 0 if gpus.source.wait or gpus.batch else START_SECONDS
            view = link.persist(lambda login: login.ask("await_start", name, seconds))
            if view["has_started"] or view["state"] in ACTIVE:
                state = "is queued" if view["state"] == QUEUED else "runs"
                say(
                    f"It {state} on {record.target.host}. To follow it: outboard runs attach {name}"
                )
                return Ending(0, detached=name)
        return _attach(link, record, Attachment(name, starting.streams, say, is_owner=True), say)


@contextlib.contextmanager
def reaching(
    name: str, say: Say, takes_server: bool = False
) -> Iterator[tuple[Link, RunRecord, View]]:
    record = RunRecord.named(name)
    with contextlib.closing(Link(record.target, say)) as link:
        if not (views := link.login.ask("list_runs", [record.name], False)):
            raise CannotRun(
                f"{record.target.host} does not have {record.name}: it was removed there, or never "
                "started.",
                f"`outboard runs remove {record.name}` forgets it.",
            )
        if views[0].get("is_server") and not takes_server:
            raise CannotRun(
                f"{record.name} is only a job that serves a program on this machine.",
                "Its output and its files are here already.",
            )
        yield link, record, views[0]


def attach(name: str, say: Say) -> Ending:
    with reaching(name, say) as (link, record, view):
        if view["state"] in ACTIVE:
            say("Ctrl-C goes to the program. To leave it running, close this terminal.")
        return _attach(link, record, Attachment(record.name, view["streams"], say, False), say)


def _attach(link: Link, record: RunRecord, attachment: Attachment, say: Say) -> Ending:
    again = f"outboard runs attach {record.name}"
    try:
        with attachment.standing_in():
            view = _follow(link, attachment, say, f"The run goes on. If you leave: {again}")
    except Left as left:
        say(f"The run goes on. To follow it: {again}")
        return Ending(left.exit_code)
    except HostUnreachable as error:
        raise HostUnreachable(str(error), f"\nThe run goes on. To follow it: {again}") from None
    code, verdict = view["exit_code"], None
    if view["job_log"].strip() and view["state"] != STOPPED:
        say(f"Job {view['job']} itself printed:\n{view['job_log'].strip()}")
    if view["state"] == LOST and view["job"]:
        say(f"{record.name} has no exit code: job {view['job']} was ended, or could not start it.")
    elif view["state"] == LOST:
        say(f"{record.name} was lost with no exit code. The host may have restarted, or killed it.")
    elif attachment.write_error:
        code = code or 128 + signal.SIGPIPE
    elif code and not (attachment.was_stopped or view["state"] == STOPPED):
        verdict = _judge(link.login, attachment, view)
    try:
        is_whole = _fetch(link, Fetch(record, view, say))
    except (OutboardError, KeyboardInterrupt) as error:
        say(f"{error} To get the run's files: outboard runs fetch {record.name}".strip())
        is_whole = False
    return Ending(1 if code is None else code or int(not is_whole), verdict)


def _follow(link: Link, follower: Follower, say: Say, note: str = "") -> View:
    """Say why its job waits, whenever it does."""
    view, waiting = link.persist(follower, note=note), None
    while follower.waits and view["state"] in ACTIVE:
        from outboard.runs.batch import Waiting

        waiting = waiting or Waiting(follower.name, say)
        link.persist(functools.partial(waiting.tell, job=view["job"]), note=note)
        time.sleep(_QUEUE_PAUSE_SECONDS)
        view = link.persist(follower, note=note)
    return view


def _judge(login: Login, output: Follower, view: View) -> "Explanation":
    from outboard.explain import explanations
    from outboard.explain.scanner import Findings, Scanner

    findings = Findings()
    for stream, name in ((2, "stderr"), (1, "stdout")):
        text = bytes(output.starts[stream] + output.ends[stream])
        scanner = Scanner(findings, name)
        scanner.feed(text)
        scanner.finish()
        if b"ModuleNotFoundError" in text:
            with contextlib.suppress(OutboardError):
                login.ask("doubt_environment", view["python"])
    scanner = Scanner(findings, "the job's log")
    scanner.feed(view["job_log"].encode())
    scanner.finish()
    return explanations.with_exit_code(explanations.conclude(findings), view["exit_code"])


def _fetch(link: Link, fetch: Fetch) -> bool:
    try:
        link.persist(fetch, settings.RECONNECT_SECONDS.read())
    finally:
        fetch.tell()
    return not fetch.failed


def fetch(name: str, paths: Sequence[str], takes_all: bool, say: Say) -> bool:
    """Return whether all that was asked for is here."""
    with reaching(name, say) as (link, record, view):
        if view["state"] in ACTIVE:
            say(f"{record.name} has not ended. These are its files so far.")
        job = Fetch(record, view, say, paths, takes_all)
        is_whole = _fetch(link, job)
    if not (job.fetched or job.failed or job.refused or job.large):
        say("There is nothing new to fetch.")
    return is_whole


def logs(name: str, follows: bool, say: Say) -> int:
    with reaching(name, say) as (link, record, _):
        try:
            _follow(link, Follower(record.name, follows), say)
        except Left as left:
            return left.exit_code
    return 0


def stop(name: str, say: Say) -> tuple[View, View]:
    """Return the run before and after."""
    with reaching(name, say, takes_server=True) as (link, record, view):
        seconds = settings.RECONNECT_SECONDS.read()
        return view, link.persist(lambda login: login.ask("stop_run", record.name), seconds)


def resubmit(name: str, say: Say) -> str:
    """Give a program on this machine a new job, and return its id."""
    with reaching(name, say, takes_server=True) as (link, record, _):
        return str(link.login.ask("submit_again", record.name))


def losses(views: Sequence[View]) -> list[str]:
    """Say what removing these would end or delete."""
    going = [f"{view['name']} has not ended." for view in views if view["state"] in ACTIVE]
    strays = dict.fromkeys(path for view in views for path in view["strays"])
    going += [f"These were written outside the project:{some_of(list(strays))}"] if strays else []
    return going + [
        f"{view['name']} has {view['unfetched_files']:,} file(s) that were never fetched."
        for view in views
        if view["unfetched_files"]
    ]


def remove(name: str, confirm: Callable[[list[str]], None], is_forced: bool, say: Say) -> None:
    """`confirm` gets what would be lost, and raises to leave everything as it is."""
    record = RunRecord.named(name)
    try:
        login = Login(record.target, say)
    except (HostUnreachable, CannotDeploy) as error:
        if not is_forced:
            raise HostUnreachable(
                str(error), "\nIf the host is gone, --force forgets the run."
            ) from None
        say(f"{error}\nThe run is only forgotten here. Whatever it has on the host is left.")
    else:
        with contextlib.closing(login):
            remove_all(login, login.ask("list_runs", [record.name], True), confirm)
    _forget(record.name)


def remove_all(login: Login, views: Sequence[View], confirm: Callable[[list[str]], None]) -> None:
    confirm(losses(views))
    for view in views:
        login.ask("remove_run", view["name"])
        _forget(view["name"])


def _forget(name: str) -> None:
    records.forget(name)
    if NAME.fullmatch(name):
        shutil.rmtree(drafts_of(name), ignore_errors=True)


def survey(chosen: Sequence[RunRecord], say: Say) -> list[View]:
    """A run whose host does not answer is `unknown`, and one that its host lacks is `gone`."""
    by_host: dict[str, list[RunRecord]] = {}
    for record in chosen:
        by_host.setdefault(repr(record.login | {"remote_python": None}), []).append(record)
    seen: dict[str, View] = {}
    for some in by_host.values():
        names = [record.name for record in some]
        try:
            with contextlib.closing(Login(some[-1].target, say)) as login:
                views = login.ask("list_runs", names, True)
                for view in (each for each in views if each["job"] and each["state"] == QUEUED):
                    from outboard.runs.batch import why_it_waits

                    view["why"] = why_it_waits(login, view["name"], view["job"])
            seen |= {name: {"state": "gone"} for name in names} | {v["name"]: v for v in views}
        except OutboardError as error:
            say(str(error))
    fields = ("exit_code", "ended", "unfetched_files", "unfetched_bytes", "job", "why")
    return [
        {
            "name": record.name,
            "state": seen.get(record.name, {}).get("state", "unknown"),
            "host": record.target.host,
            "program": record.program,
            "project": record.root,
            "started": record.started,
            **{name: seen.get(record.name, {}).get(name) for name in fields},
        }
        for record in chosen
    ]
