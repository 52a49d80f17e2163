"""What a GPU server needs of diagnosis: which GPUs to offer, and why it cannot."""

import os

from outboard.errors import CannotServe
from outboard.explain.causes import CAUSES
from outboard.explain.explanations import explain_text
from outboard.gpus import allocation, survey
from outboard.leases.withheld import withheld

_HOLDERS_SECONDS = 2
_SHOWN_HOLDERS = 8
_ROOM_STEPS = 4  # GPUs with about the same share free keep their order.


def working_first() -> tuple[dict[str, str], list[str]]:
    """Return the variables that show the emptiest working GPU first, and a line on each bad one.

    Full GPUs stay, at the end: they may be free later. Leased and drained ones go.
    If NVML cannot tell, torch is left to try.
    """
    machine = survey.survey(taken := withheld())
    shown = survey.visible(machine.gpus)
    if not shown or any(gpu.is_mig for gpu in shown):
        return {}, []
    notes = [
        " ".join(
            [
                f"GPU {gpu.index}: {gpu.problem} ({gpu.cause}).",
                *(f"Held by {h}." for h in gpu.holders[:_SHOWN_HOLDERS]),
            ]
        )
        for gpu in shown
        if not gpu.works
    ]
    if len(notes) == len(shown):
        cause = CAUSES[shown[0].cause or ""]
        raise CannotServe(
            "\n".join([f"No GPU here works. {cause.summary}", *notes]), f"\n{cause.remedies[0]}"
        )
    kept = [
        gpu for gpu in shown if gpu.cause in (None, "gpu-held-by-others") and gpu.uuid not in taken
    ]
    kept.sort(
        key=lambda gpu: (
            not gpu.works,
            -round(_ROOM_STEPS * (gpu.free_bytes or 0) / (gpu.total_bytes or 1)),
        )
    )
    return allocation.variables_for(kept) if kept != shown else {}, notes


def why_cuda_failed(output: str) -> str:
    """Take torch's error and its warnings. Return the cause and the first remedy."""
    cause, detail = explain_text(output).cause, ""
    if cause in (None, "no-visible-gpu", "no-nvidia-driver") and (machine := survey.read()).cause:
        cause, detail = machine.cause, f" {machine.problem}"
    if cause == "cuda-oom":  # The server has yet to allocate anything.
        cause, detail = "gpu-held-by-others", f" {who_holds_memory()}"
    if cause == "no-visible-gpu" and allocation.MASK in os.environ:
        detail += f" {allocation.MASK} is {os.environ[allocation.MASK]!r}."
    if cause is None:
        return "Run `outboard doctor` on this machine."
    return f"{cause}: {CAUSES[cause].summary}{detail}\n{CAUSES[cause].remedies[0]}"


def who_holds_memory(uuid: str | None = None) -> str:
    """Name the largest holders of that GPU, or of all."""
    gpus = [gpu for gpu in survey.read(_HOLDERS_SECONDS).gpus if uuid in (None, gpu.uuid)]
    found = sorted((h for gpu in gpus for h in gpu.holders), key=lambda h: -(h.used_bytes or 0))
    named = (
        f"this session, {h}" if h.pid == os.getpid() else str(h) for h in found[:_SHOWN_HOLDERS]
    )
    return f"The GPU's memory is held by: {'; '.join(named)}." if found else ""
