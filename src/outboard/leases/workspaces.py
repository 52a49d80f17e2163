"""Workspaces: containers with leased GPUs, and a folder of the user's that outlives them."""

import contextlib
import glob
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
import msgspec

from outboard import private, settings
from outboard.errors import BadSetting, HostUnavailable, LeaseRefused, WorkspaceFailed
from outboard.leases import client, protocol, views
from outboard.leases.engine import STOP_SECONDS, Container, Engine
from outboard.leases.policy import user_name

FORMAT_VERSION = 1
MAX_FILE_BYTES = 16 << 10
DEFAULT_IMAGE = "docker.io/pytorch/pytorch"


class Spec(msgspec.Struct, frozen=True):
    version: int
    image: str
    num_gpus: int
    folder: str
    has_snapshot: bool = False  # Of what was installed in an earlier container.


def _folder() -> Path:
    return settings.data_folder() / "workspaces" / os.uname().nodename


def names() -> list[str]:
    return sorted(name.removesuffix(".json") for name in glob.glob("*.json", root_dir=_folder()))


def lease_of(name: str, seen: protocol.Snapshot) -> protocol.LeaseView | None:
    return next(
        (e for e in seen.leases if e.is_mine and (e.kind, e.label) == ("workspace", name)), None
    )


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
            with self._file.open("rb") as file:
                fields = msgspec.json.decode(file.read(MAX_FILE_BYTES), type=dict)
            if isinstance(version := fields.get("version"), int) and version > FORMAT_VERSION:
                raise BadSetting(
                    f"{self._file} has format version {version}, and this outboard reads "
                    f"{FORMAT_VERSION}.",
                    "Upgrade outboard.",
                )
            return msgspec.convert(fields, Spec)
        except FileNotFoundError:
            raise WorkspaceFailed(
                f"You have no workspace {self.name}.",
                f"`outboard workspace deploy {self.name}` makes it.",
            ) from None
        except (OSError, msgspec.DecodeError) as error:
            raise BadSetting(
                f"{self._file} cannot be read: {error}.",
                "Delete it, and create the workspace again. Its files stay.",
            ) from None

    def _save(self, spec: Spec) -> Spec:
        self._file.with_suffix(".draft").write_bytes(msgspec.json.encode(spec))
        self._file.with_suffix(".draft").replace(self._file)
        return spec

    def container(self) -> Container | None:
        return self.engine.containers().get(self.name)

    def create(self, num_gpus: int, image: str, folder: Path | None) -> None:
        folder = (folder or Path.home() / "workspace" / self.name).absolute()
        if self.exists:
            raise WorkspaceFailed(
                f"You already have a workspace {self.name}.",
                "Start it, or retire it first: its files stay.",
            )
        if not re.fullmatch(r"[A-Za-z0-9][\w./:@-]{0,254}", image, re.ASCII):
            raise BadSetting(
                f"{image[:80]!r} is not the name of an image.", f"Give one such as {DEFAULT_IMAGE}."
            )
        if re.search('[,"]', str(folder)) or not str(folder).isprintable():
            raise BadSetting(
                f"An engine cannot mount {str(folder)!r}.",
                "Give --folder a path with no comma, quote or control code.",
            )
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
        self._save(Spec(FORMAT_VERSION, image, num_gpus, str(folder)))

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
        is_new = old is None or set(old.gpus) != set(gpus)
        if old and is_new:
            self._say(
                "Its GPUs are other ones, so it moves to a new container, with all that is "
                "installed."
            )
            self.engine.run("commit", old.id, self._snapshot, seconds=None)
            spec = self._save(msgspec.structs.replace(spec, has_snapshot=True))
            self.engine.run("rm", old.id)
        try:
            if is_new:
                self.engine.create(
                    self.name,
                    self._snapshot if spec.has_snapshot else spec.image,
                    Path(spec.folder),
                    gpus,
                )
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
