"""Get a Python on the host for the CUDA shim's server. It needs cuBLAS, and no torch."""

from typing import Any

from outboard.errors import CannotDeploy
from outboard.remote import environment
from outboard.remote.installation import satisfies, this_installation
from outboard.remote.login import Login
from outboard.remote.target import Say, Target

MIN_DRIVER, MIN_CAPABILITY = 580, 75  # What CUDA 13 needs.
_CUBLAS, _CUBLAS_BYTES = "nvidia-cublas", 2_000_000_000
_CUBLAS_WANTED = f"{_CUBLAS}==13.*"


def prepare(login: Login, target: Target, say: Say) -> tuple[str, list[str]]:
    """Return the server's Python, and its path. Every check comes before any download."""
    ours, facts = this_installation(), login.ask("facts", True)
    names = [_CUBLAS, *ours.requirements]
    found = environment.inspect_named(login, target, names)
    if facts["driver"]:
        _check_cuda_13(target, facts)
    elif target.device != "cpu":
        raise CannotDeploy(
            environment.no_driver(target, facts),
            "\nCheck `nvidia-smi` there: a cluster's login node often has no GPU.",
        )
    if not found:
        found = login.ask("inspect", environment.new_enough_python(login, facts, say)[0], names)
    added = []
    if facts["driver"] and not (
        satisfies(found["packages"][_CUBLAS], _CUBLAS_WANTED)
        or login.ask("has_library", "libcublas.so.13")
    ):
        added = _add_cublas(login, target, facts, found["python"], say)
    added += environment.add_requirements(login, target, facts, found, say)
    return found["python"], [ours.code.put(login), *added, *found["paths"]]


def _check_cuda_13(target: Target, facts: Any) -> None:
    instead = "`outboard run --on-host` runs a program that is built for an older CUDA."
    if int(facts["driver"].partition(".")[0]) < MIN_DRIVER:
        raise CannotDeploy(
            f"The NVIDIA driver of {target.host} is too old: it is {facts['driver']}, and the "
            f"shim's CUDA 13 needs {MIN_DRIVER} or later.",
            f"Ask its administrator to update the driver. {instead}",
        )
    if (best := max(facts["capabilities"], default=MIN_CAPABILITY)) < MIN_CAPABILITY:
        raise CannotDeploy(
            f"The GPU of {target.host} has compute capability {best / 10}, and the shim's CUDA 13 "
            f"needs {MIN_CAPABILITY / 10} or more.",
            f"Use a newer GPU. {instead}",
        )


def _add_cublas(login: Login, target: Target, facts: Any, python: str, say: Say) -> list[str]:
    """It has a folder of its own, which any Python can use, since it is large."""
    name = f"cublas-13-{facts['machine']}"
    if folder := login.ask("find_packages", name):
        return [folder]
    environment.check_disk(login, facts, _CUBLAS_BYTES)
    say(f"Installing {_CUBLAS_WANTED} for driver {facts['driver']}.")
    return [environment.install(login, target, python, name, [_CUBLAS_WANTED], say)]
