"""Find out what the server's device is, without touching CUDA in this process.

A process that has used CUDA cannot fork sessions that do, so a child does the looking.
"""

import multiprocessing
import os
import uuid
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

import psutil
import torch

from outboard.diagnose.serving import why_cuda_failed
from outboard.errors import CannotServe
from outboard.pytorch import internals
from outboard.server.backends import mispredicted
from outboard.server.operations import custom
from outboard.wire.handshake import DeviceFacts, Gpu
from outboard.wire.plans import MAX_DEVICES

T = TypeVar("T")

PROBE_SECONDS = 120
IMPORT_SECONDS = 900  # A module may compile its kernels.
# A script that asks is told of a GPU like an A100, on which bfloat16 and TF32 work.
_TEST_MODE_PROPERTIES: dict[str, int | str] = {
    "major": 8,
    "minor": 0,
    "warp_size": 32,
    "gcnArchName": "CPU",
    "clock_rate": 1_410_000,
    "memory_clock_rate": 1_215_000,
    "memory_bus_width": 5120,
    "L2_cache_size": 40 << 20,
    "regs_per_multiprocessor": 65536,
    "max_threads_per_block": 1024,
    "max_threads_per_multi_processor": 2048,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 163 << 10,
    "shared_memory_per_multiprocessor": 164 << 10,
    "is_integrated": 0,
    "is_multi_gpu_board": 0,
    "pci_bus_id": 0,
    "pci_device_id": 0,
    "pci_domain_id": 0,
}

# cuDNN chooses the sizes of some of their results, so a stand-in cannot show what they are.
_SIZED_BY_CUDNN = dict.fromkeys(
    (
        "cudnn_batch_norm",
        "_batch_norm_with_update",
        "_batch_norm_no_update",
        "_cudnn_rnn",
        "_cudnn_rnn_backward",
    ),
    ("always",),
)
# This operation resizes its state, and its meta kernel does not.
_RESIZES_STATE = {"_fused_moving_avg_obs_fq_helper": ("always",)}
MISPREDICTED_ON_CPU = mispredicted.CPU | _RESIZES_STATE
MISPREDICTED_ON_CUDA = mispredicted.CUDA | _RESIZES_STATE | _SIZED_BY_CUDNN


def probe(name: str, count: int | None = None) -> DeviceFacts:
    """Raise CannotServe, with the reason, unless the device can run an operation.

    With no count, "cuda" means every visible GPU, and "cuda:N" or "cpu" one device.
    """
    device = torch.device(name)
    if device.type == "cpu":
        properties = _TEST_MODE_PROPERTIES | {"multi_processor_count": os.cpu_count() or 1}
        total_bytes, ids = (
            psutil.virtual_memory().total,
            (uuid.UUID(int=n) for n in range(count or 1)),
        )
        return DeviceFacts(
            "cpu",
            tuple(Gpu("CPU (test mode)", total_bytes, properties | {"uuid": str(n)}) for n in ids),
            torch.default_generator.get_state().numel(),
            MISPREDICTED_ON_CPU,
            fused_operations("CPU"),
        )
    if not torch.backends.cuda.is_built():
        raise CannotServe(
            f"torch {torch.__version__} was built without CUDA.",
            "To use an NVIDIA GPU, install a CUDA build of torch.",
        )
    check_driver = "Run `outboard gpus` to find the GPU that hangs."
    return _in_child(lambda: _try_cuda(device, count), "Starting CUDA", PROBE_SECONDS, check_driver)


def imported_operations(modules: tuple[str, ...]) -> tuple[str, ...]:
    if not modules:
        return ()
    activity, next_step = f"Importing {', '.join(modules)}", "Try that in Python on this machine."
    return _in_child(
        lambda: custom.operations_added_by(modules), activity, IMPORT_SECONDS, next_step
    )


def fused_operations(dispatch_key: str) -> tuple[str, ...]:
    with_kernel = internals.operations_with_kernel
    names = set(with_kernel("CompositeImplicitAutograd")) & set(with_kernel(dispatch_key))
    return tuple(sorted(names))


def _in_child(look: Callable[[], T], activity: str, seconds: int, next_step: str) -> T:
    def report(writer: Connection) -> None:
        os.dup2(2, 1)  # Whoever started the server reads its stdout for the address.
        try:
            writer.send(look())
        except CannotServe as error:
            writer.send(error)

    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=report, args=(writer,))
    child.start()
    writer.close()
    try:
        if not reader.poll(seconds):
            raise CannotServe(f"{activity} took more than {seconds} s.", next_step)
        found: T | CannotServe = reader.recv()
    except EOFError:
        raise CannotServe(f"{activity} crashed its process.", next_step) from None
    finally:
        child.kill()
        child.join()
        reader.close()
    if isinstance(found, CannotServe):
        raise found
    return found


def _try_cuda(device: torch.device, count: int | None) -> DeviceFacts:
    # The reason is often only in a warning. This process ends before they need restoring.
    warned = warnings.catch_warnings(record=True).__enter__()
    try:
        torch.cuda.init()
        first, visible = device.index or 0, torch.cuda.device_count()
        count = count or (min(visible, MAX_DEVICES) if device.index is None else 1)
        if first + count > visible:
            raise CannotServe(
                f"There is no cuda:{first + count - 1}: this machine shows {visible} GPU(s).",
                "Ask for fewer, or use --device cuda for all of them.",
            )
        # A build for other GPUs only fails here.
        torch.ones(2, device=torch.device("cuda", first)).sum().item()
        has_cudnn = torch.backends.cudnn.is_available() and torch.version.hip is None
        return DeviceFacts(
            "cuda",
            tuple(map(_describe, range(first, first + count))),
            torch.cuda.get_rng_state(first).numel(),
            MISPREDICTED_ON_CUDA,
            fused=fused_operations("CUDA"),
            lacking=mispredicted.LACKING_ON_CUDA,
            cuda_version=torch.version.cuda or "0.0",
            cudnn_version=torch.backends.cudnn.version() if has_cudnn else None,
        )
    except CannotServe:
        raise
    except Exception as error:
        said = "\n".join([*(str(warning.message) for warning in warned), str(error)])
        first_line = str(error).strip().partition("\n")[0]
        raise CannotServe(
            f"CUDA cannot be used: {first_line}", f"\n{why_cuda_failed(said)}"
        ) from None


def _describe(index: int) -> Gpu:
    found = torch.cuda.get_device_properties(index)
    values = {name: getattr(found, name) for name in dir(found) if not name.startswith("_")}
    rest = {name: value if type(value) is int else str(value) for name, value in values.items()}
    del rest["name"], rest["total_memory"]
    return Gpu(found.name, found.total_memory, rest)
