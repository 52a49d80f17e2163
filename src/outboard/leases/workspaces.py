"""Workspaces: containers with leased GPUs, and a folder of the user's that outlives them."""

import contextlib
import glob
import json
import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import msgspec

from outboard import private, settings, stored
from outboard.errors import (
    BadSetting,
    HostUnavailable,
    LeaseRefused,
    OutboardError,
    WorkspaceFailed,
)
from outboard.leases import client, protocol, views
from outboard.leases.engine import STOP_SECONDS, Container, Engine
from outboard.leases.mounts import Mount, check_path
from outboard.leases.policy import user_name
from outboard.process.foreground import run_program

FORMAT = stored.Format(
    json.loads,
    256 << 10,
    "Delete it, and create the workspace again. Its files stay.",
    migrations=[dict],  # Version 2 adds keys, which an earlier release would drop.
)
_SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]


class Spec(msgspec.Struct, frozen=True):
    version: int
    image: str
    num_gpus: int
    folder: str
    has_snapshot: bool = False  # Whether an image keeps what an earlier container had installed.
    ports: tuple[tuple[int, int], ...] = ()
    mounts: tuple[Mount, ...] = ()
    memory_bytes: int | None = None
    mig: str = ""
    is_stale: bool = False  # Whether its container has other ports or mounts.


class Listed(msgspec.Struct, frozen=True):
    """Its fields are those of `outboard workspace list --json`."""

    name: str
    state: str
    num_gpus: int
    lease: int | None
    image: str
    folder: str


def _folder() -> Path:
    return settings.data_folder() / "workspaces" / os.uname().nodename


def names() -> list[str]:
    return sorted(name.removesuffix(".json") for name in glob.glob("*.json", root_dir=_folder()))


def lease_of(name: str, seen: protocol.Snapshot) -> protocol.LeaseView | None:
    return next(
        (e for e in seen.leases if e.is_mine and (e.kind, e.label) == ("workspace", name)), None
    )


def listing(seen: protocol.Snapshot, say: client.Say) -> list[Listed]:
    rows, containers = [], Engine().containers() if names() else {}
    for name in names():
        spec, lease = Workspace(name, say).spec(), lease_of(name, seen)
        state = "running" if name in containers and containers[name].pid else "stopped"
        number = lease.id if lease else None
        rows.append(Listed(name, state, spec.num_gpus, number, spec.image, spec.folder))
    return rows


def disagreements(seen: protocol.Snapshot) -> tuple[list[str], list[str]]:
    """Return alerts about the caller's own containers, and notes on the engine."""
    if not names():
        return [], []
    try:
        engine = Engine()
        running = {name: found for name, found in engine.containers().items() if found.pid}
        notes = [
            "Docker runs as root here, so whoever may use it can get round any lease."
        ] * engine.is_rootful_docker
    except WorkspaceFailed as error:
        return [], [f"Containers were not compared. {error}"]
    alerts = [
        f"Workspace {name} runs with GPUs that it has no lease for. Stop it, and start it again."
        for name, found in running.items()
        if found.gpus
        and not ((lease := lease_of(name, seen)) and set(lease.gpus) == set(found.gpus))
    ]
    return alerts, notes


class Workspace:
    def __init__(self, name: str, say: client.Say) -> None:
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_-]{0,38}[A-Za-z0-9])?", name):
            raise BadSetting(
                f"{name[:60]!r} cannot name a workspace.",
                "Use up to 40 letters and digits, with _ or - between them.",
            )
        self.name, self._say, self.engine = name, say, Engine()
        self._file = _folder() / f"{name}.json"
        self._snapshot = f"localhost/outboard-{os.getuid()}:{name}"

    @property
    def exists(self) -> bool:
        return self._file.exists()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        private.make_folder(self._file.parent)
        with filelock.FileLock(self._file.with_suffix(".lock")):
            yield

    def spec(self) -> Spec:
        try:
            return FORMAT.read(self._file, lambda fields: msgspec.convert(fields, Spec))
        except stored.Missing:
            raise WorkspaceFailed(
                f"You have no workspace {self.name}.",
                f"`outboard workspace deploy {self.name}` makes it.",
            ) from None

    def _save(self, spec: Spec) -> Spec:
        stored.write(self._file, msgspec.json.encode(spec))
        return spec

    def container(self) -> Container | None:
        return self.engine.containers().get(self.name)

    def change(self, changes: Mapping[str, Any]) -> None:
        """These are fields of its spec. They hold from its next start."""
        spec = self.spec()
        if (changed := msgspec.structs.replace(spec, **changes)) == spec:
            return
        if (found := self.container()) and found.pid:
            raise WorkspaceFailed(
                f"{self.name} is running, and its ports, mounts and share are fixed meanwhile.",
                f"Save your work, and run `outboard workspace stop {self.name}` first.",
            )
        is_stale = spec.is_stale or (spec.ports, spec.mounts) != (changed.ports, changed.mounts)
        self._save(msgspec.structs.replace(changed, is_stale=is_stale))

    def create(self, num_gpus: int | None, image: str, folder: Path | None) -> None:
        num_gpus = 1 if num_gpus is None else num_gpus
        folder = (folder or Path.home() / "workspace" / self.name).absolute()
        if self.exists:
            raise WorkspaceFailed(
                f"You already have a workspace {self.name}.",
                "Start it, or retire it first: its files stay.",
            )
        if not re.fullmatch(r"[A-Za-z0-9][\w./:@-]{0,254}", image, re.ASCII):
            raise BadSetting(
                f"{image[:80]!r} is not the name of an image.",
                "Give one such as docker.io/library/python:3.12.",
            )
        check_path(str(folder), "--folder")
        if not self.engine.has_image(image):
            self._say(f"Pulling {image}.")
            self.engine.pull(image)
        try:
            for each in (folder, folder / ".home"):
                each.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise BadSetting(
                f"Cannot make {folder}: {error.strerror}.", "Name another with --folder."
            ) from None
        self._save(Spec(FORMAT.version, image, num_gpus, str(folder)))

    def deploy(
        self,
        num_gpus: int | None,
        image: str | None,
        default_image: Callable[[], str],
        folder: Path | None,
        changes: Mapping[str, Any],
        wait: bool,
        seconds: float | None,
    ) -> Container:
        """Make the workspace if it is new, and start it. A new one that cannot start is removed."""
        is_new = not self.exists
        if (
            is_new
            or image not in (None, self.spec().image)
            or (folder and str(folder.absolute()) != self.spec().folder)
        ):
            self.create(num_gpus, image or default_image(), folder)  # It refuses one that exists.
        try:
            self.change(changes)
            return self.start(num_gpus, wait, seconds)
        except BaseException:
            with contextlib.suppress(OutboardError):
                if is_new:
                    self.retire()
            raise

    def enter(self, container: Container, command: list[str], as_root: bool = False) -> int:
        """Run a command in the container, or else a shell. Return its exit code."""
        flags = "-it" if sys.stdin.isatty() and sys.stdout.isatty() else "-i"
        if as_root and os.getuid() and self.engine.is_rootful_docker:
            raise WorkspaceFailed(
                "Under this Docker, root in a workspace is the host's root.",
                "Use rootless podman, or an image that has what you need.",
            )
        user = ["--user=0:0"] * as_root
        entering = [self.engine.program, "exec", flags, *user, container.id, *(command or _SHELL)]
        lease = lease_of(self.name, client.ask(protocol.Look())) if container.gpus else None
        if lease is None:
            return run_program(entering, {}, self._say)
        with client.watching(lease, self._say) as start_watching:
            return run_program(entering, {}, self._say, on_start=lambda _: start_watching())

    def start(self, num_gpus: int | None, wait: bool, seconds: float | None) -> Container:
        spec, found = self.spec(), self.container()
        count = spec.num_gpus if num_gpus is None else num_gpus
        if found and found.pid:
            seen = client.ask(protocol.Look(is_fresh=True))
            client.warn_of(seen, self._say)
            if len(found.gpus) == count and (not count or lease_of(self.name, seen)):
                self.engine.check_gpus(found)
                return found
            self._make_way(found, count, wait, seen)
        how = {"kind": "workspace", "label": self.name, "wait": wait, "seconds": seconds}
        how |= {"memory_bytes": spec.memory_bytes, "mig": spec.mig}
        with contextlib.ExitStack() as stack:
            lease = None
            if count:
                lease = stack.enter_context(
                    client.leasing(
                        count, self._say, True, preferred=found.gpus if found else (), **how
                    )
                )
            started = self._start_on(lease, found)
        self._save(msgspec.structs.replace(self.spec(), num_gpus=count))
        if (
            os.getuid()
            and self.engine.is_podman
            and shutil.which("loginctl")
            and not Path("/var/lib/systemd/linger", user_name(os.getuid())).exists()
        ):
            self._say("It stops when you log out, unless you run `loginctl enable-linger`.")
        return started

    def _make_way(self, found: Container, count: int, wait: bool, seen: protocol.Snapshot) -> None:
        """Devices are fixed while a container runs. Stop it only if the change can then be made."""
        if len(found.gpus) == count:
            raise WorkspaceFailed(
                f"{self.name} runs without a lease.",
                f"Save your work, and run `outboard workspace stop {self.name}`.",
            )
        within_reach = len(found.gpus) + (
            0 if seen.queue else sum(gpu.state == "free" for gpu in seen.gpus)
        )
        if count > min(
            len(seen.gpus) if wait else within_reach,
            seen.quota if seen.quota is not None else count,
        ):
            raise LeaseRefused(
                views.no_gpus(
                    seen,
                    f"you ask for {count}",
                    f"{self.name} is left running. Ask for fewer, or add --wait.",
                )
            )
        self._say(f"Stopping {self.name}, to change its GPUs.")
        self.stop()

    def _start_on(self, lease: protocol.LeaseView | None, old: Container | None) -> Container:
        gpus, spec = lease.gpus if lease else [], self.spec()
        is_new = old is None or set(old.gpus) != set(gpus) or spec.is_stale
        if old and is_new:
            self._say(
                "The workspace has other GPUs, ports or mounts now, so it moves to a new "
                "container, with all that is installed."
            )
            self.engine.run("commit", old.id, self._snapshot, seconds=math.inf)
            spec = self._save(msgspec.structs.replace(spec, has_snapshot=True))
            self.engine.run("rm", old.id)
        try:
            if is_new:
                self.engine.create(
                    self.name,
                    self._snapshot if spec.has_snapshot else spec.image,
                    Path(spec.folder),
                    gpus,
                    spec.ports,
                    spec.mounts,
                )
                self._save(msgspec.structs.replace(spec, is_stale=False))
            self.engine.run("start", f"outboard-{os.getuid()}-{self.name}")
            found = self.container()
            if not found or not found.pid:
                raise WorkspaceFailed(
                    f"{self.name} ended as soon as it started.",
                    "Use an image that has sh and sleep.",
                )
            if lease:
                client.ask(protocol.Bind(lease.id, found.pid, found.id))
            self.engine.check_gpus(found)
            return found
        except BaseException:
            with contextlib.suppress(WorkspaceFailed):
                if failed := self.container():
                    self.engine.run("stop", "-t", "1", failed.id)
                    if is_new:
                        self.engine.run("rm", "--force", failed.id)
            raise

    def stop(self) -> None:
        self.spec()
        if (found := self.container()) and found.pid:
            self.engine.run("stop", "-t", str(STOP_SECONDS), found.id)
        with contextlib.suppress(HostUnavailable):  # The daemon sees for itself that it has ended.
            if lease := lease_of(self.name, client.ask(protocol.Look())):
                client.ask(protocol.Release(lease.id))

    def retire(self) -> None:
        spec = self.spec()
        self.stop()
        if found := self.container():
            self.engine.run("rm", found.id)
        if spec.has_snapshot and self.engine.has_image(self._snapshot):
            self.engine.run("rmi", self._snapshot)
        self._file.unlink()
