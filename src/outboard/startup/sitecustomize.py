"""Commands that run a program put this folder on PYTHONPATH, so every Python below starts here.

Under `outboard run` it makes cuda mean the remote GPU, once the program imports torch, or with
`--shim` turns cuDNN off. Under `outboard watch` it lets the process be asked where it is, and notes
how many GPUs it is for. Under `outboard profile` it traces some steps. It may run in any Python.
"""

import atexit
import contextlib
import importlib
import importlib.util
import os
import sys


def _watch_for_torch() -> None:
    if importlib.util.find_spec("outboard"):
        importlib.import_module("outboard.aliasing")
    elif importlib.util.find_spec("torch"):
        sys.stderr.write(
            f"outboard: Warning: {sys.executable} has torch but not outboard, so cuda is not the "
            "remote GPU there. Install outboard in that environment.\n"
        )


def _profile() -> None:
    importlib.import_module("outboard.diagnose.profile.capture").install()


def _offer_stack() -> "int | None":
    import faulthandler
    import signal

    with contextlib.suppress(OSError, KeyError):
        path = os.path.join(os.environ["OUTBOARD_WATCH"], f"{os.getpid()}.stack")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(signal.SIGURG, descriptor)
        return descriptor
    return None


def _offer_rank(dumps: "int | None") -> None:
    pause, _, folder = os.environ.get("OUTBOARD_WATCH_RANKS", "").partition(" ")
    with contextlib.suppress(Exception):  # An old Python, or a node with no /tmp, runs without.
        importlib.import_module("outboard_rank").offer(folder, float(pause), dumps)


def _note_mask() -> None:
    with contextlib.suppress(OSError, KeyError):
        mask, folder = os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OUTBOARD_WATCH"]
        with open(os.path.join(folder, f"{os.getpid()}.mask"), "w") as file:
            file.write(mask[:4096])


def _note_count(count: object, kind: str) -> None:
    if str(count).isdigit() and str(count) != "0":
        with contextlib.suppress(OSError, KeyError):
            open(os.path.join(os.environ["OUTBOARD_WATCH"], f"{count}.{kind}"), "w").close()


def _note_ranks() -> None:
    _note_count(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE"), "ranks")


def _note_gpus() -> None:
    """Count those that torch has used. This starts nothing on any of them."""
    torch = sys.modules.get("torch")
    with contextlib.suppress(Exception):
        if torch and torch.cuda.is_initialized():
            indices = range(torch.cuda.device_count())
            _note_count(sum(map(torch._C._cuda_hasPrimaryContext, indices)), "gpus")


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    this = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this)


if os.environ.get("OUTBOARD_CUDA_ALIAS", "0") != "0":
    _watch_for_torch()
if os.environ.get("OUTBOARD_SHIM") and sys.version_info >= (3, 10):
    importlib.import_module("outboard_shim").install()  # No older one has a CUDA 13 torch.
if os.environ.get("OUTBOARD_PROFILE") and importlib.util.find_spec("outboard"):
    importlib.import_module("outboard.imports").when_imported("torch", _profile)
if os.environ.get("OUTBOARD_WATCH"):
    _offer_rank(_offer_stack())
    os.register_at_fork(after_in_child=_offer_stack)
    _note_ranks()
    atexit.register(_note_ranks)
    atexit.register(_note_gpus)
    atexit.register(_note_mask)
_run_the_one_that_this_hides()
