"""Get a Python on the host that has the right torch, and the rest of what outboard imports."""

import re
import shlex
import sys
from dataclasses import dataclass, field
from typing import Any

from packaging.version import Version

from outboard.errors import CannotDeploy
from outboard.remote import bootstrap
from outboard.remote.builds import PYTORCH_INDEX, choose_build
from outboard.remote.installation import digest_of, pip_code, satisfies, this_installation
from outboard.remote.login import Login
from outboard.remote.target import Say, Target
from outboard.wire.handshake import release_of

# The environment, and the downloads while pip unpacks them.
CUDA_BYTES, CPU_BYTES, PACKAGES_BYTES = 9_000_000_000, 2_000_000_000, 200_000_000
_SCHEDULER_SECONDS = 10


@dataclass(frozen=True)
class TorchChoice:
    version: str
    tag: str
    reason: str
    suffix: str = ""  # For torch and the packages that are built for it, such as "+cu126".
    indexes: dict[str, str] = field(default_factory=dict)

    @property
    def requirement(self) -> str:
        version, release = Version(self.version), release_of(self.version)
        if version.is_prerelease:  # No index keeps a nightly for long.
            return f"torch=={release}.0{self.suffix}" if self.suffix else f"torch=={release}.*"
        return f"torch=={version.public}{self.suffix}"


def prepare(
    login: Login, target: Target, say: Say, node_facts: Any = None
) -> tuple[str, list[str]]:
    """Return a server's Python, and its path. Every check comes before any download.

    With `node_facts`, the server will run on such a node, and not on this host.
    """
    ours, facts = this_installation(), node_facts or login.ask("facts", target.device != "cpu")
    names = ["torch", *ours.requirements]
    found = inspect_named(login, target, names)
    if target.device != "cpu" and not (facts["driver"] or node_facts):
        check_not_a_login_node(login, target, facts)
        raise CannotDeploy(
            no_driver(target, facts),
            "\nCheck `nvidia-smi` there: a cluster's login node often has no GPU. To test without "
            "one, use --device cpu.",
        )
    if not (found and found["packages"]["torch"]):
        torch = choose_torch(target, facts, ours.torch_version)
        if found:
            python, version = found["python"], "{}.{}".format(*found["version"])
        else:
            python, version = new_enough_python(login, facts, say)
        _, python = make_with_torch(login, target, facts, torch, python, version, say)
        found = login.ask("inspect", python, names)
    if release_of(found["packages"]["torch"] or "") != ours.torch_release:
        raise CannotDeploy(
            f"{found['python']} on {target.host} has torch {found['packages']['torch']}, and this "
            f"machine {ours.torch_version}.",
            f"Install torch {ours.torch_release} there, or give --remote-python '' to have an "
            "environment made. Under --on-host the two may differ.",
        )
    added = add_requirements(login, target, facts, found, say)
    return found["python"], [ours.code.put(login), *added, *found["paths"]]


def new_enough_python(login: Login, facts: Any, say: Say) -> tuple[str, str]:
    """Return a Python that can run outboard, and its version."""
    if Version(facts["python_version"]) >= Version(bootstrap.NEW_ENOUGH[-1]):
        return facts["python"], facts["python_version"]
    return own_python(login, facts, say)


def own_python(login: Login, facts: Any, say: Say) -> tuple[str, str]:
    """Return a Python of this machine's version, or failing that any that is new enough."""
    version, host = bootstrap.own_python_version(), login.target.host
    is_needed = Version(facts["python_version"]) < Version(bootstrap.NEW_ENOUGH[-1])
    versions = list(dict.fromkeys([version, *(bootstrap.NEW_ENOUGH if is_needed else ())]))
    if python := login.ask("find_python", version):
        return python, version
    say(f"{host} has no Python {version}. Getting one with uv, for outboard alone.")
    try:
        uv = bootstrap.uv_for(facts["machine"])
        login.ask("install_python", bootstrap.install_python(uv, versions), data=uv)
        for version in versions:
            if python := login.ask("find_python", version):
                return python, version
        raise CannotDeploy("The one that it installed does not run.")
    except CannotDeploy as error:
        cause = f"uv could not get a Python on {host}: {error}"
        if is_needed:
            raise CannotDeploy(cause, bootstrap.GET_A_PYTHON) from None
        say(f"{cause}\nUsing Python {facts['python_version']} instead.")
    return facts["python"], facts["python_version"]


def inspect_named(login: Login, target: Target, names: list[str]) -> Any:
    """Return what is known of --remote-python, if there is one. It must be able to run outboard."""
    found = target.remote_python and login.ask("inspect", target.remote_python, names)
    if found and found["version"] < [3, 11]:
        raise CannotDeploy(
            f"Outboard needs Python 3.11 or later on {target.host}, and its {target.remote_python} "
            f"is too old: Python {'.'.join(map(str, found['version']))}.",
            "Give --remote-python '' to have a newer one used or installed. Or use --on-host, "
            "which runs a program in any Python.",
        )
    return found


def no_driver(target: Target, facts: Any) -> str:
    said = f" nvidia-smi says: {facts['driver_problem']}" if facts["driver_problem"] else ""
    return f"{target.host} has no working NVIDIA driver.{said}"


def check_not_a_login_node(login: Login, target: Target, facts: Any) -> None:
    """A scheduler's commands may be installed where there is no cluster."""
    for scheduler in facts["schedulers"]:
        question = ["sinfo", "--noheader"] if scheduler == "slurm" else ["qstat", "-Q"]
        if login.ask("ask_scheduler", question, _SCHEDULER_SECONDS)[0] != 0:
            continue
        typed = sys.argv[2:] if sys.argv[1:2] == ["run"] else ["--host", target.host, "SCRIPT"]
        command = shlex.join(["outboard", "run", "--scheduler", scheduler, *typed])
        raise CannotDeploy(
            f"{no_driver(target, facts)} It has {scheduler}, so it may be a cluster's login node.",
            f"This submits a job, which spends your allocation:\n  {command}\nTo test without a "
            "GPU, use --device cpu.",
        )


def mirror_of(target: Target) -> dict[str, str]:
    return {"PIP_INDEX_URL": target.index_url} if target.index_url else {}


def packages_name(facts: Any, found: Any) -> tuple[str, list[str]]:
    """Return the name of the folder for what this Python lacks of outboard's needs, and those."""
    needs = this_installation().requirements.items()
    missing = [line for name, line in needs if not satisfies(found["packages"][name], line)]
    return digest_of([found["python"], found["version"][:2], facts["machine"], missing]), missing


def add_requirements(login: Login, target: Target, facts: Any, found: Any, say: Say) -> list[str]:
    """Return the folder, if one is needed. Hold the lock of deployments."""
    name, missing = packages_name(facts, found)
    if not missing:
        return []
    if folder := login.ask("find_packages", name):
        return [folder]
    check_disk(login, facts, PACKAGES_BYTES)
    return [install(login, target, found["python"], name, missing, say)]


def install(
    login: Login, target: Target, python: str, name: str, lines: list[str], say: Say
) -> str:
    """Return the folder, of this name, into which the packages have gone."""
    arguments = (python, name, lines, pip_code().put(login))
    try:
        return str(login.ask("add_packages", *arguments, mirror_of(target)))
    except CannotDeploy:
        if not target.index_url:
            raise
        say("The mirror may hold only torch. Trying the host's own pip settings for the rest.")
        return str(login.ask("add_packages", *arguments, {}))


def choose_torch(target: Target, facts: Any, version: str) -> TorchChoice:
    if not facts["driver"]:
        return TorchChoice(version, "cpu", "a host with no GPU in use", "", mirror_of(target))
    cards = facts["capabilities"]
    build = choose_build(release_of(version), facts["driver"], cards, facts["machine"])
    reason = f"driver {facts['driver']} ({build.tag})"
    if build.is_default:
        return TorchChoice(version, build.tag, reason, "", mirror_of(target))
    indexes = mirror_of(target) or {"PIP_EXTRA_INDEX_URL": PYTORCH_INDEX + build.tag}
    return TorchChoice(version, build.tag, reason, f"+{build.tag}", indexes)


def make_with_torch(
    login: Login,
    target: Target,
    facts: Any,
    torch: TorchChoice,
    python: str,
    version: str,
    say: Say,
) -> tuple[str, str]:
    """Return the name and the Python of an environment that has only torch."""
    name = f"torch-{release_of(torch.version)}-{torch.tag}-python-{version}"
    name += "" if facts["machine"] == "x86_64" else f"-{facts['machine']}"  # A home may be shared.
    if made := login.ask("find_environment", name):
        return name, made["python"]
    check_disk(login, facts, CPU_BYTES if torch.tag == "cpu" else CUDA_BYTES)
    source = hide_password(next(iter(torch.indexes.values()), "the host's own pip index"))
    say(f"Installing {torch.requirement} for {torch.reason}, from {source}.")
    code = pip_code().put(login)
    return name, login.ask("make_environment", name, python, torch.requirement, code, torch.indexes)


def hide_password(text: str) -> str:
    return re.sub(r"//[^/]*@", "//****@", text)


def check_disk(login: Login, facts: Any, needed_bytes: int) -> None:
    host, elsewhere = login.target.host, "export XDG_DATA_HOME at the top of its ~/.bashrc"
    if facts["forbids_programs"]:
        raise CannotDeploy(
            f"{host} runs no programs from the disk of {facts['folder']}: it is mounted noexec.",
            f"To use another disk, {elsewhere}.",
        )
    if (free_bytes := login.ask("free_bytes")) < needed_bytes:
        raise CannotDeploy(
            f"{host} has too little disk: {free_bytes / 1e9:.1f} GB are free for "
            f"{facts['folder']}, and {needed_bytes / 1e9:g} GB are needed.",
            f"Free some, or use --remote-python. To use a larger disk, {elsewhere}.",
        )
