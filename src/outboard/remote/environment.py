"""Get a Python on the host that has the right torch, and the rest of what the server imports."""

import re
from typing import Any

from packaging.version import Version

from outboard.errors import CannotDeploy
from outboard.remote.builds import PYTORCH_INDEX, choose_build
from outboard.remote.installation import digest_of, satisfies, this_installation
from outboard.remote.ssh import Login
from outboard.remote.target import Say, Target
from outboard.wire.handshake import release_of

# The environment, and the downloads while pip unpacks them.
CUDA_BYTES, CPU_BYTES, PACKAGES_BYTES = 9_000_000_000, 2_000_000_000, 200_000_000


def prepare(login: Login, target: Target, say: Say) -> tuple[str, list[str]]:
    """Return the Python, and what to put on its path. Every check comes before any download."""
    ours, facts = this_installation(), login.ask("facts")
    if target.device != "cpu" and not facts["driver"]:
        said = f" nvidia-smi says: {facts['driver_problem']}" if facts["driver_problem"] else ""
        raise CannotDeploy(
            f"{target.host} has no working NVIDIA driver.{said}",
            "\nCheck `nvidia-smi` there: a cluster's login node often has no GPU. To test without "
            "one, use --device cpu.",
        )
    mirror = {"PIP_INDEX_URL": target.index_url} if target.index_url else {}
    python = target.remote_python or _make(login, target, facts, mirror, say)
    found = login.ask("versions", python, ["torch", *ours.requirements])
    if release_of(found["torch"] or "") != ours.torch_release:
        has = f"torch {found['torch']}" if found["torch"] else "no torch"
        raise CannotDeploy(
            f"{python} on {target.host} has {has}, and this machine {ours.torch_version}.",
            f"Install torch {ours.torch_release} there, or give --remote-python '' to have an "
            "environment made.",
        )
    paths = []
    if missing := [
        line for name, line in ours.requirements.items() if not satisfies(found[name], line)
    ]:
        _check_room(target, facts, PACKAGES_BYTES)
        arguments = (python, digest_of([python, facts["python_version"], missing]), missing)
        try:
            paths.append(login.ask("add_packages", *arguments, mirror))
        except CannotDeploy:
            if not mirror:
                raise
            say("The mirror may hold only torch. Trying the host's own pip settings for the rest.")
            paths.append(login.ask("add_packages", *arguments, {}))
    return python, [login.ask("put_code", ours.digest, ours.files), *paths]


def _make(login: Login, target: Target, facts: Any, indexes: dict[str, str], say: Say) -> str:
    ours = this_installation()
    version = Version(ours.torch_version)
    exact = None if version.is_prerelease else version.public  # No index keeps a nightly for long.
    requirement = f"torch=={exact or ours.torch_release + '.*'}"
    source, tag, reason = target.index_url or "the host's own pip index", "cpu", "the test mode"
    if target.device != "cpu":
        build = choose_build(ours.torch_release, facts["driver"], facts["capabilities"])
        tag, reason = build.tag, f"driver {facts['driver']} ({build.tag})"
        if not build.is_default:
            requirement = f"torch=={exact or ours.torch_release + '.0'}+{tag}"
            if not target.index_url:
                source = PYTORCH_INDEX + tag
                indexes = {"PIP_EXTRA_INDEX_URL": source}
    name = f"torch-{ours.torch_release}-{tag}-python-{facts['python_version']}"
    if not login.ask("is_made", name):
        if not facts["has_venv"]:
            raise CannotDeploy(
                f"{facts['python']} on {target.host} cannot make environments: it has no venv or "
                "ensurepip.",
                f"Ask for the package python{facts['python_version']}-venv, or name an environment "
                "that has torch with --remote-python.",
            )
        _check_room(target, facts, CPU_BYTES if tag == "cpu" else CUDA_BYTES)
        say(
            f"Installing {requirement} for {reason}, from {re.sub(r'//[^/]*@', '//****@', source)}."
        )
    return str(login.ask("make_environment", name, requirement, indexes))


def _check_room(target: Target, facts: Any, needed_bytes: int) -> None:
    if facts["free_bytes"] < needed_bytes:
        raise CannotDeploy(
            f"{target.host} has too little disk: {facts['free_bytes'] / 1e9:.1f} GB are free for "
            f"{facts['folder']}, and {needed_bytes / 1e9:g} GB are needed.",
            "Free some, set XDG_DATA_HOME there to a larger disk, or use --remote-python.",
        )
