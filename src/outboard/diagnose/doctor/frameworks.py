"""Check torch and TensorFlow: that they fit the driver and the cards, and get right answers."""

import importlib.util
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from packaging.version import Version

from outboard import settings
from outboard.diagnose.doctor.checks import Check, failed, of_child, passed, skipped
from outboard.errors import CannotDeploy
from outboard.gpus import allocation
from outboard.gpus.records import Gpu, Machine
from outboard.process import children
from outboard.remote.builds import PYTORCH_INDEX, RELEASES, choose_build, release_for
from outboard.wire.handshake import release_of

_TRIALS = Path(__file__).with_name("trials.py")


def trial(*arguments: object, **variables: str) -> children.Command:
    return children.script(_TRIALS, *arguments, **variables, **{settings.CUDA_ALIAS.name: "0"})


def describe_torch(seconds: float) -> tuple[Check, dict[str, Any] | None]:
    if not importlib.util.find_spec("torch"):
        return skipped("torch", "It is not installed in this Python."), None
    (outcome,) = children.run([trial("describe")], seconds)
    if not outcome.records:
        return of_child("torch", outcome, "wrong-python-env", "wrong-python-env"), None
    return passed("torch", versions_of(outcome.records[0])), outcome.records[0]


def versions_of(found: dict[str, Any]) -> str:
    parts = {"CUDA": found["cuda"], "cuDNN": found["cudnn"], "NCCL": found["nccl"]}
    versions = (f"{name} {version}" for name, version in parts.items() if version)
    return ", ".join([found["version"], *versions])


def check_build(torch: dict[str, Any], machine: Machine, gpus: Sequence[Gpu]) -> Check:
    name, cuda, remedy = "torch build", torch["cuda"], _install_line(torch, machine, gpus)
    if not cuda:
        return failed(name, "cpu-only-torch", f"torch {torch['version']} has no CUDA.", remedy)
    if machine.cuda and int(cuda.split(".")[0]) > int(machine.cuda.split(".")[0]):
        detail = f"torch needs CUDA {cuda}, and driver {machine.driver} has {machine.cuda}."
        return failed(
            name, "driver-too-old", detail, remedy, "Or ask the administrator to update the driver."
        )
    for gpu in gpus:
        if gpu.capability and not runs_on(torch["architectures"], gpu.capability, cuda):
            has = " ".join(torch["architectures"])
            detail = f"GPU {gpu.index} ({gpu.name}) is sm_{gpu.capability}, and torch has {has}."
            return failed(name, "unsupported-gpu-arch", detail, remedy)
    if not machine.cuda or not all(gpu.capability for gpu in gpus):
        return skipped(name, "The driver does not say its CUDA version, or the GPUs' capability.")
    return passed(name, f"CUDA {cuda} fits driver {machine.driver} and the GPUs.")


def runs_on(architectures: Sequence[str], capability: int, cuda: str = "0") -> bool:
    """Machine code runs on later GPUs of its own major version, and PTX on all later ones.

    Jetson's GPUs need code of their own, but for Orin from CUDA 13.2 on.
    """
    is_apart = capability in (53, 62, 72) or (capability == 87 and Version(cuda) < Version("13.2"))
    for found in filter(None, (re.match(r"(sm|compute)_(\d+)", name) for name in architectures)):
        built = int(found[2])
        is_related = built == capability if is_apart else built // 10 == capability // 10
        if built <= capability and (found[1] == "compute" or is_related):
            return True
    return False


def _install_line(torch: dict[str, Any], machine: Machine, gpus: Sequence[Gpu]) -> str:
    driver, cards = machine.driver or "0", [g.capability for g in gpus if g.capability]
    release = (
        release_for(release_of(torch["version"]), driver, cards, os.uname().machine) or RELEASES[-1]
    )
    try:
        build = choose_build(release, driver, cards, os.uname().machine)
    except CannotDeploy as error:
        return str(error)
    index = "" if build.is_default else f" --index-url {PYTORCH_INDEX}{build.tag}"
    return (
        f"Install the {build.tag} build: `pip install --force-reinstall "
        f"'torch=={release}.*'{index}`."
    )


def check_computing(gpus: Sequence[Gpu], seconds: float, device: str = "cuda") -> Iterator[Check]:
    # A MIG instance is named only by the user's own mask.
    jobs = [
        trial("compute", device, **({} if g.is_mig else allocation.variables_for([g])))
        for g in gpus
    ]
    for gpu, outcome in zip(gpus, children.run(jobs, seconds), strict=True):
        name = f"computation on GPU {gpu.index}"
        if not outcome.records:
            yield of_child(name, outcome, "gpu-unresponsive", "cuda-init-failed")
        elif outcome.records[0]["is_right"]:
            yield passed(name, "A matrix product gave the known answer.")
        else:
            yield failed(name, "gpu-ecc-error", "A matrix product gave a wrong answer.")


def check_peer_copies(gpus: Sequence[Gpu], seconds: float, device: str = "cuda") -> Check:
    name, devices = "copies between GPUs", [f"{device}:{n}" for n in range(len(gpus))]
    (outcome,) = children.run(
        [trial("peer_copies", *devices, **allocation.variables_for(gpus))], seconds
    )
    if not outcome.records:
        return of_child(name, outcome, "nccl-p2p-broken", "nccl-p2p-broken")
    if wrong := outcome.records[0]["wrong"]:
        source, target = (gpus[devices.index(each)].index for each in wrong[0])
        return failed(
            name, "nccl-p2p-broken", f"A copy from GPU {source} to GPU {target} changed the data."
        )
    return passed(name, "Every pair kept the data.")


def check_all_reduce(gpus: Sequence[Gpu], seconds: float, device: str = "cuda") -> Check:
    problem = _all_reduce(gpus, seconds, device)
    if problem is None:
        return passed("all-reduce", f"{len(gpus)} GPUs gave the known sum.")
    for switch, cause in (
        ("NCCL_P2P_DISABLE", "nccl-p2p-broken"),
        ("NCCL_SHM_DISABLE", "shm-too-small"),
    ):
        if _all_reduce(gpus, seconds, device, **{switch: "1"}) is None:
            return failed(
                "all-reduce", cause, f"{problem.detail} With {switch}=1 it gave the known sum."
            )
    return problem


def _all_reduce(gpus: Sequence[Gpu], seconds: float, device: str, **variables: str) -> Check | None:
    variables |= allocation.variables_for(gpus) | {"NCCL_DEBUG": "WARN"}
    with tempfile.TemporaryDirectory() as folder:
        meeting, size = Path(folder, "store"), len(gpus)
        jobs = [trial("all_reduce", device, meeting, n, size, **variables) for n in range(size)]
        outcomes = children.run(jobs, seconds, together=True)
    if unfinished := [outcome for outcome in outcomes if not outcome.records]:
        first = next((outcome for outcome in unfinished if outcome.exit_code), unfinished[0])
        return of_child("all-reduce", first, "collective-timeout", "nccl-system-error")
    if not all(outcome.records[0]["is_right"] for outcome in outcomes):
        return failed("all-reduce", "nccl-system-error", "It gave a wrong sum.")
    return None


def check_tensorflow(has_gpu: bool, seconds: float) -> Check:
    name = "TensorFlow"
    if not importlib.util.find_spec("tensorflow"):
        return skipped(name, "It is not installed in this Python.")
    if not has_gpu:
        return skipped(name, "There is no GPU for it here.")
    (outcome,) = children.run([trial("tensorflow")], seconds)
    if not outcome.records:
        return of_child(name, outcome, "gpu-unresponsive", "cuda-library-conflict")
    detail = "{version} sees {gpus} GPU(s).".format(**outcome.records[0])
    if outcome.records[0]["gpus"]:
        return passed(name, detail)
    return failed(
        name,
        "cuda-library-conflict",
        detail,
        "Install it with its own CUDA libraries: `pip install 'tensorflow[and-cuda]'`.",
    )
