"""Tell from an out-of-memory message's own numbers what filled the GPU."""

import re
from typing import Literal, TypeAlias

import msgspec

from outboard.explain.causes.base import Cause
from outboard.units import BYTES_IN, size_text

Kind: TypeAlias = Literal["too-large", "fragmented", "held-by-others"]

CONTEXT_BYTES = 1 << 30  # About what CUDA and its libraries take beside PyTorch's allocator.
LARGE_SHARE = 0.25
_MIN_FRAGMENTED_SHARE = 0.05
_SIZE = rf"(\d{{1,15}}(?:\.\d{{1,6}})?)({'|'.join(BYTES_IN)})"
# With the spaces taken out, as lines wrap anywhere. `@` is a size.
_FIELDS = {
    "asked": ("Triedtoallocate@",),
    "total": ("totalcapaci?tyof@", "@totalcapacity"),
    "free": ("@isfree", "@free"),
    "own": ("thisprocesshas@",),
    "allocated": ("@isallocatedbyPyTorch", "@alreadyallocated"),
    "idle": ("@isreservedbyPyTorchbutunallocated", "@cached"),
    "reserved": ("@reservedintotal",),
}


class Figures(msgspec.Struct, frozen=True):
    kind: Kind
    asked_bytes: int
    total_bytes: int
    own_bytes: int
    unallocated_bytes: int  # The part of `own_bytes` that PyTorch reserves and no tensor uses.
    others_bytes: int


def _sizes(pattern: str, text: str) -> list[int]:
    found = re.findall(pattern.replace("@", _SIZE), text)
    return [int(float(number) * BYTES_IN[unit]) for number, unit in found]


def figures_in(message: str) -> Figures | None:
    start, again, rest = re.sub(r"[^\w.;]", "", message).partition("Triedtoallocate")
    text = start + again + rest.partition(again or "\n")[0]  # Another rank's may follow.
    read = {
        name: sizes[0]
        for name, patterns in _FIELDS.items()
        for pattern in patterns[::-1]
        if (sizes := _sizes(pattern, text))
    }
    if not {"asked", "total", "free", "allocated"} <= read.keys():
        return None
    asked, total, allocated = read["asked"], read["total"], read["allocated"]
    reserved = read.get("reserved", allocated + read.get("idle", 0))
    # In a container, this process is listed like any other, under the host's number for it.
    listed = [size for size in _sizes(r"Process\d+has@", text) if size >= 0.98 * reserved]
    could_be_own = min(listed, default=total) <= reserved + max(4 * CONTEXT_BYTES, reserved // 4)
    own = read.get("own") or (min(listed) if listed and could_be_own else reserved + CONTEXT_BYTES)
    own = min(own, max(total - read["free"], reserved))
    others, idle = max(total - read["free"] - own, 0), reserved - allocated
    kind: Kind = "too-large"
    if others >= LARGE_SHARE * total and own + asked <= total:
        kind = "held-by-others"
    elif idle >= max(asked, _MIN_FRAGMENTED_SHARE * total):
        kind = "fragmented"
    return Figures(kind, asked, total, own, idle, others)


def advise(figures: Figures, cause: Cause) -> tuple[str, tuple[str, ...]]:
    """Return what the numbers say, and the cause's remedies in the order that fits them."""
    asked, total, own, idle, others = map(size_text, msgspec.structs.astuple(figures)[1:])
    remedies = tuple(each for each in cause.remedies if each not in cause.only_without_figures)
    if figures.kind == "held-by-others":
        return (
            f"Others hold {others} of the GPU's {total}. This process had {own}, and asked for "
            f"{asked} more.",
            remedies,
        )
    if figures.kind == "fragmented":
        first = (
            "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, and pad batches to a few "
            "sizes."
        )
        return (
            f"Its memory is fragmented: {idle} lay unused in pieces, and none could hold {asked}.",
            (first, *remedies),
        )
    if figures.asked_bytes > figures.total_bytes:
        first = (
            "Find the tensor that is so large: look for an unintended broadcast, or a very "
            "long sequence."
        )
        return f"One tensor of {asked} is larger than the whole GPU, of {total}.", (
            first,
            *remedies,
        )
    return (
        f"The model and its batch are too large: they took {own} of {total}, and needed {asked} "
        "more.",
        remedies,
    )
