"""The Python that a program runs in on a host: the one that is named, or one made for it."""

import re
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from outboard.remote import bootstrap, environment
from outboard.remote.builds import PYTORCH_INDEX, RELEASES
from outboard.remote.deployment import locked
from outboard.remote.environment import TorchChoice
from outboard.remote.installation import digest_of, pip_code, this_installation
from outboard.remote.login import Login
from outboard.remote.target import Say, Target
from outboard.runs.packages import Packages
from outboard.wire.handshake import release_of

PACKAGES_BYTES = 500_000_000
_BUILT_FOR_TORCH = ("torchvision", "torchaudio")
# The host's build of torch brings its own of these.
_TORCHS_OWN = re.compile(
    r"nvidia-(cublas|cuda-(cupti|nvrtc|runtime)|cudnn|cufft|cufile|curand|cusolver|cusparse(lt)?"
    r"|nccl|nvjitlink|nvshmem|nvtx)(-cu\d+)?|cuda-(toolkit|bindings)|(pytorch-)?triton"
)
_FIRST_CUDA_13_DRIVER, _FIRST_JAX_WITH_CUDA_13 = 580, Version("0.7.1")


@dataclass(frozen=True)
class Python:
    path: str
    is_made: bool


def for_program(login: Login, target: Target, facts: Any, packages: Packages, say: Say) -> Python:
    torch = _choose_torch(target, facts, packages)
    wanted, version = _wanted(facts, packages, torch), bootstrap.own_python_version()
    name = f"program-{digest_of([wanted, version, facts['machine'], torch and torch.tag])}"
    found = login.ask("find_environment", name)
    if not found or found["is_doubted"]:
        with locked(login, say):
            found = login.ask("find_environment", name)  # Whoever had the lock may have made it.
            if not found or found["is_doubted"]:
                _make(login, target, facts, name, wanted, torch, packages.source, say)
                found = login.ask("find_environment", name)
    if lacking := [*map(environment.hide_password, found["lacking"]), *packages.local]:
        say(f"Warning: these cannot be installed on {target.host}: {', '.join(lacking)}.")
    return Python(found["python"], is_made=True)


def _choose_torch(target: Target, facts: Any, packages: Packages) -> TorchChoice | None:
    if not (version := packages.versions.get("torch")):
        return None
    if facts["driver"] and Version(release_of(version)) < Version(RELEASES[0]):
        # Its builds are not in the table, so it is taken as it was locked.
        mirror, tag = environment.mirror_of(target), Version(version).local or ""
        if not re.fullmatch(r"cu\d+", tag):
            return TorchChoice(version, "cuda", "the lock file", "", mirror)
        indexes = mirror or {"PIP_EXTRA_INDEX_URL": PYTORCH_INDEX + tag}
        return TorchChoice(version, tag, "the lock file", f"+{tag}", indexes)
    return environment.choose_torch(target, facts, version)


def _wanted(facts: Any, packages: Packages, torch: TorchChoice | None) -> dict[str, Any]:
    pins = {name: f"{name}=={version}" for name, version in packages.versions.items()}
    pins |= {name: f"{name} @ {link}" for name, link in packages.links.items()}
    rooted = dict(packages.for_linux)
    if torch:
        for name in packages.versions.keys() & _BUILT_FOR_TORCH:
            pins[name] = f"{name}=={Version(packages.versions[name]).public}{torch.suffix}"
        pins, rooted = (
            {k: line for k, line in some.items() if k != "torch" and not _TORCHS_OWN.fullmatch(k)}
            for some in (pins, rooted)
        )
    jax = packages.versions.get("jax")
    if jax and facts["driver"] and not any(name.startswith("jax-cuda") for name in pins):
        is_new = int(facts["driver"].partition(".")[0]) >= _FIRST_CUDA_13_DRIVER
        is_new = is_new and Version(jax) >= _FIRST_JAX_WITH_CUDA_13
        is_new = is_new and not (torch and torch.tag.startswith("cu12"))
        rooted["jax-cuda"] = f"jax[cuda{13 if is_new else 12}]=={jax}"
    return {"pins": pins, "rooted": rooted, "torch": [torch.requirement] if torch else []}


def _make(
    login: Login,
    target: Target,
    facts: Any,
    name: str,
    wanted: dict[str, Any],
    torch: TorchChoice | None,
    source: str,
    say: Say,
) -> None:
    environment.check_disk(login, facts, PACKAGES_BYTES)
    # Packages have their versions for one Python, so the host should have the same.
    (python, version), base = environment.own_python(login, facts, say), None
    if torch:
        base, _ = environment.make_with_torch(login, target, facts, torch, python, version, say)
    indexes = torch.indexes if torch else environment.mirror_of(target)
    say(f"Making an environment on {target.host} from {source}. It is kept for later runs.")
    login.ask(
        "make_program_environment", name, python, base, wanted, pip_code().put(login), indexes
    )


def for_outboard(
    login: Login, target: Target, facts: Any, python: str, say: Say
) -> tuple[str, list[str]]:
    """Return a Python that can run outboard, this one if it can, and what to put on its path."""
    names = list(this_installation().requirements)
    if (found := login.ask("inspect", python, names))["version"] < [3, 11]:
        found = login.ask("inspect", environment.new_enough_python(login, facts, say)[0], names)
    name, missing = environment.packages_name(facts, found)
    if not missing:
        return found["python"], []
    if folder := login.ask("find_packages", name):
        return found["python"], [folder]
    with locked(login, say):
        return found["python"], environment.add_requirements(login, target, facts, found, say)
