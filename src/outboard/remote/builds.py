"""Which build of torch a host's driver and cards can run."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from packaging.version import Version

from outboard.errors import CannotDeploy

PYTORCH_INDEX = "https://download.pytorch.org/whl/"


@dataclass(frozen=True)
class Build:
    tag: str
    releases: tuple[str, ...]
    min_driver: int
    capabilities: Container[int]  # 10 × major + minor.
    is_default: bool = False  # It is what a plain `pip install torch` takes.
    machine: str = "x86_64"


RELEASES = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")
_ARM_CARDS = set(range(80, 1000)) - {87}  # Orin runs others' code only from CUDA 13.2 on.
BUILDS = (  # The first that fits is chosen. A driver runs every CUDA of its own major version.
    Build("cu132", ("2.15", "2.16"), 580, range(75, 1000), is_default=True),
    Build("cu130", ("2.11", "2.12", "2.13", "2.14"), 580, range(75, 1000), is_default=True),
    Build("cu126", ("2.11", "2.12", "2.13", "2.14"), 525, range(50, 100)),
    Build("cu128", ("2.11",), 570, range(75, 130)),
    Build("cu132", ("2.15", "2.16"), 580, range(80, 1000), is_default=True, machine="aarch64"),
    Build("cu130", RELEASES[:4], 580, _ARM_CARDS, is_default=True, machine="aarch64"),
    Build("cu132", ("2.14",), 580, range(80, 1000), machine="aarch64"),
    Build("cu126", RELEASES[:4], 525, _ARM_CARDS & set(range(100)), machine="aarch64"),
)


def choose_build(
    release: str, driver: str, capabilities: Sequence[int], machine: str = "x86_64"
) -> Build:
    if Version(release) < Version(RELEASES[0]):
        raise CannotDeploy(
            f"This machine has torch {release}, and outboard needs {RELEASES[0]} or later.",
            "Install a newer torch here.",
        )
    if machine not in {build.machine for build in BUILDS}:
        raise CannotDeploy(
            f"PyTorch publishes no CUDA build for the host's processor, {machine}.",
            "Name an environment that has torch with --remote-python.",
        )
    if build := _fitting(release, driver, capabilities, machine):
        return build
    if for_card := _for_cards(release, sorted(capabilities)[-1:], machine):
        cause = (
            f"The host's NVIDIA driver is too old: it is {driver}, and torch {release} on its GPU "
            f"needs {min(build.min_driver for build in for_card)} or later."
        )
        step = "Ask its administrator to update the driver."
    else:
        cause = (
            f"The host's GPU has compute capability {max(capabilities) / 10}, which no build of "
            f"torch {release} for {machine} supports."
        )
        step = "Use a newer GPU."
    if other := release_for(release, driver, capabilities, machine):
        step += f" Or run `pip install 'torch=={other}.*'` on this machine: the host can run that."
    raise CannotDeploy(cause, step)


def image_for(version: str, driver: str, capabilities: Sequence[int], machine: str) -> str:
    """Return PyTorch's own container image for these GPUs, of this torch if that can be."""
    wanted = min("{}.{}".format(*Version(version).release), RELEASES[-1], key=Version)
    release = release_for(wanted, driver, capabilities, machine)
    if machine != "x86_64" or not release:
        raise CannotDeploy("PyTorch has no image for this host.", "Name one with --image.")
    tag = choose_build(release, driver, capabilities, machine).tag
    return f"docker.io/pytorch/pytorch:{release}.0-cuda{tag[2:-1]}.{tag[-1]}-cudnn9-runtime"


def release_for(wanted: str, driver: str, capabilities: Sequence[int], machine: str) -> str | None:
    """Return the wanted release if the host can run it, or else the newest that it can."""
    releases = (wanted, *reversed(RELEASES))
    return next((each for each in releases if _fitting(each, driver, capabilities, machine)), None)


def _fitting(release: str, driver: str, capabilities: Sequence[int], machine: str) -> Build | None:
    # One old card, such as the one that drives a screen, must not rule out the others.
    for cards in (capabilities, sorted(capabilities)[-1:]):
        for build in _for_cards(release, cards, machine):
            if int(driver.partition(".")[0]) >= build.min_driver:
                return build
    return None


def _for_cards(release: str, cards: Sequence[int], machine: str) -> list[Build]:
    """A release that is newer than any known here is taken to be built like the newest."""
    known = min(release, RELEASES[-1], key=Version)
    return [
        build
        for build in BUILDS
        if build.machine == machine
        and known in build.releases
        and all(card in build.capabilities for card in cards)
    ]
