"""podman or docker, run as the calling user. The daemon never runs it: that would lend out root."""

import functools
import math
import os
import re
import resource
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from outboard import settings
from outboard.errors import WorkspaceFailed
from outboard.leases.mounts import Mount
from outboard.leases.policy import user_name
from outboard.process import children

STOP_SECONDS = 20
_MAX_OPEN_FILES = 1 << 20
# The first process. Its exit kills the others at once, so it asks them to stop, and waits.
# Among the host's own processes it refuses to run: `kill -1` would reach them all.
_INIT = (
    "[ $$ = 1 ] || exit 1; "
    "finish() { kill -TERM -1; while kill -0 -1; do sleep 0.2; done; exit 0; } 2>/dev/null; "
    "trap finish TERM; while :; do sleep 3600 & wait; done"
)
_LIST_GPUS = (
    "if command -v nvidia-smi >/dev/null; then nvidia-smi -L; else ls /dev/nvidia[0-9]*; fi"
)
_REGENERATE = "`sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"
_ADVICE = (
    (
        "unresolvable CDI|could not select device driver|not an absolute path",
        f"The engine does not know this GPU. Ask the administrator to run {_REGENERATE}. If "
        "that has been done: podman 4.9 cannot read the newest specs, so add `--feature-flag "
        "no-additional-gids-for-device-nodes` to it, or upgrade podman. Docker before 28.2 needs "
        '`"features": {"cdi": true}` in its daemon.json.',
    ),
    (
        r"libcuda|libnvidia|CDI",
        f"The CDI spec is from before a driver update. Ask the administrator to run {_REGENERATE}.",
    ),
    (
        "short-name|manifest unknown|pull access|not found: manifest",
        "Check the image's name, and write its registry before it.",
    ),
    (
        "Cannot connect to the Docker|permission denied while trying",
        "Install podman, or ask for access to Docker.",
    ),
    (
        "address already in use|port is already allocated",
        "Choose another number on the host, as with --port 9000:8888.",
    ),
    (r'"?sh"?: executable file not found', "Use an image that has a shell."),
    ("", "Put that right, and try again."),
)


@dataclass(frozen=True)
class Container:
    id: str
    pid: int  # 0 unless it runs.
    gpus: tuple[str, ...]


class Engine:
    def __init__(self) -> None:
        wanted = settings.ENGINE.read()
        found = next(
            filter(None, map(shutil.which, [wanted] if wanted else ["podman", "docker"])), None
        )
        if found is None:
            raise WorkspaceFailed(
                f"There is no {wanted or 'podman or docker'} here.",
                "Ask the administrator to install podman.",
            )
        self.program = found

    def run(self, *arguments: str, seconds: float = 600) -> str:
        done = children.run_one([self.program, *arguments], seconds, splits_output=True)
        if done.exit_code is None:
            raise WorkspaceFailed(
                f"`{self.program} {arguments[0]}` did not end in {seconds:g} s.",
                "Check the engine.",
            )
        if done.exit_code != 0:
            said = (done.errors.strip() or done.output.strip())[-1000:]
            advice = next(advice for pattern, advice in _ADVICE if re.search(pattern, said))
            raise WorkspaceFailed(
                f"`{Path(self.program).name} {arguments[0]}` failed: {said}", f"\n{advice}"
            )
        return done.output.strip()

    @functools.cached_property
    def is_podman(self) -> bool:
        return "podman" in self.run("--version").lower()

    @functools.cached_property
    def is_rootful_docker(self) -> bool:
        return not self.is_podman and "rootless" not in self.run(
            "info", "--format", "{{.SecurityOptions}}"
        )

    def has_image(self, image: str) -> bool:
        return children.run_one([self.program, "image", "inspect", image], 600).exit_code == 0

    def pull(self, image: str) -> None:
        """At a terminal, the engine shows its own progress."""
        if (
            not sys.stderr.isatty()
            or subprocess.run([self.program, "pull", image], stdout=2).returncode
        ):
            self.run("pull", image, seconds=math.inf)

    def containers(self) -> dict[str, Container]:
        """Return this user's, by the name of their workspace."""
        ids = self.run(
            "ps", "--all", "--quiet", f"--filter=label=outboard.uid={os.getuid()}"
        ).split()
        form = (
            '{{index .Config.Labels "outboard.workspace"}} {{.Id}} {{.State.Pid}} {{index '
            '.Config.Labels "outboard.gpus"}}'
        )
        rows = (
            map(str.split, self.run("container", "inspect", "--format", form, *ids).splitlines())
            if ids
            else ()
        )
        return {name: Container(number, int(pid), tuple(gpus)) for name, number, pid, *gpus in rows}

    def create(
        self,
        name: str,
        image: str,
        folder: Path,
        gpus: Sequence[str],
        ports: Sequence[tuple[int, int]],
        mounts: Sequence[Mount],
    ) -> None:
        uid, labels = os.getuid(), {"uid": os.getuid(), "workspace": name, "gpus": " ".join(gpus)}
        variables = {
            "NVIDIA_VISIBLE_DEVICES": "void",  # Or an image could ask for them all.
            "HOME": "/workspace/.home",
            "USER": user_name(uid),  # torch looks it up, and the image does not know this user.
        }
        # Under rootless Docker, root inside is the user outside.
        user = [
            f"--user={uid}:{os.getgid()}"
            if self.is_podman or self.is_rootful_docker
            else "--user=0:0"
        ]
        if self.is_podman and uid != 0:
            user += ["--userns=keep-id", "--security-opt=label=disable"]
        # A site can make podman share the host's processes. Docker has no such default.
        processes = ["--pid=private"] if self.is_podman else []
        # An engine's defaults can be more than it may set.
        ceilings = {
            "nofile": _MAX_OPEN_FILES,
            "nproc": int(Path("/proc/sys/kernel/pid_max").read_text()),
        }
        limits = []
        for limit, ceiling in ceilings.items():
            hard = resource.getrlimit(getattr(resource, f"RLIMIT_{limit.upper()}"))[1]
            most = ceiling if hard == resource.RLIM_INFINITY else min(hard, ceiling)
            limits.append(f"--ulimit={limit}={most}:{most}")
        self.run(
            *("create", f"--name=outboard-{uid}-{name}", "--restart=no", *user, *limits),
            *processes,
            *(f"--label=outboard.{label}={value}" for label, value in labels.items()),
            *(f"--device=nvidia.com/gpu={uuid}" for uuid in gpus),
            *(f"--env={variable}={value}" for variable, value in variables.items()),
            *("--shm-size=16g", "--pids-limit=4096", "--security-opt=no-new-privileges"),
            *(f"--mount=type=bind,src={folder},dst=/workspace", "--workdir=/workspace"),
            *(f"--publish=127.0.0.1:{outside}:{inside}" for outside, inside in ports),
            *(
                f"--mount=type=bind,src={m.source},dst={m.target}"
                + ",readonly" * (not m.is_writable)
                for m in mounts
            ),
            *("--entrypoint=sh", image, "-c", _INIT),
        )

    def check_gpus(self, container: Container) -> None:
        said = self.run(
            "exec", container.id, "sh", "-c", f"{{ {_LIST_GPUS}; }} 2>&1; true", seconds=60
        )
        kind = "MIG" if any(gpu.startswith("MIG-") for gpu in container.gpus) else "GPU"
        uuids = set(re.findall(rf"{kind}-[0-9a-f-]{{36}}", said))
        count = len(uuids or re.findall(r"(?m)^/dev/nvidia\d+$", said))
        if count != len(container.gpus) or (uuids and uuids != set(container.gpus)):
            advice = (
                "Stop the workspace, and start it again: reloading systemd takes a container's "
                "GPUs away."
                if "Unknown Error" in said
                else f"Its CDI spec is wrong or old. Ask the administrator to run {_REGENERATE}."
            )
            raise WorkspaceFailed(
                f"The workspace should see its {len(container.gpus)} GPU(s), and sees "
                f"{'other ones' if count == len(container.gpus) else count}: {said[-300:]}",
                f"\n{advice}",
            )
