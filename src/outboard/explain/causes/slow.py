"""Causes of slowness. They take a measurement, so no log is read for them."""

from outboard.explain.causes.base import Cause

CAUSES = (
    Cause(
        "input-bound",
        "The GPU waits for its data.",
        fault="code",
        retry="no",
        remedies=(
            "Give the DataLoader more `num_workers`, with `pin_memory=True` and "
            "`persistent_workers=True`.",
            "Prepare the data once, before training, and use larger batches.",
        ),
    ),
    Cause(
        "communication-bound",
        "The ranks spend their time exchanging gradients.",
        fault="network",
        retry="no",
        remedies=(
            "Accumulate gradients over several batches, under `no_sync()`.",
            "Check with `NCCL_DEBUG=INFO` that NCCL uses the fast network and not sockets.",
            "Keep tensor parallelism within a node, and use FSDP across nodes.",
        ),
    ),
    Cause(
        "slow-rank",
        "The other ranks wait for one.",
        fault="code",
        retry="no",
        remedies=(
            "Give every rank the same amount of work: look for logging, saving or evaluating on "
            "one rank, and batches of uneven size.",
            "If it is always the same GPU or node, whatever its rank, run `outboard doctor` there.",
        ),
    ),
    Cause(
        "host-bound",
        "The device is idle while Python runs.",
        fault="code",
        retry="no",
        remedies=(
            "Use a larger batch, or `torch.compile`.",
            "Take `.item()`, printing and other work on the host out of the step. The trace shows "
            "where the gaps are.",
        ),
    ),
    Cause(
        "rgpu-round-trips",
        "The program waits for the remote GPU at every step.",
        fault="code",
        retry="no",
        remedies=(
            "Call `.item()`, `.cpu()` and `print` only every few steps. `outboard run --stats` "
            "shows the lines that wait.",
        ),
    ),
)
