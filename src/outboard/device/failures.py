"""Turn the server's failures into exceptions that name the user's own line."""

import enum
import functools
import os
import site
import sysconfig
import threading
from collections import OrderedDict
from typing import Any, NoReturn

import torch

import outboard
from outboard.device import session
from outboard.device.core import Site, core
from outboard.errors import RemoteError, SessionLost
from outboard.wire import messages
from outboard.wire.graphs import GRAPH_OPERATION

MAX_REMEMBERED_SITES = 4096
_USUAL_TYPES: dict[str, type[Exception]] = {
    "AcceleratorError": torch.AcceleratorError,
    "IndexError": IndexError,
    "LinAlgError": torch.linalg.LinAlgError,
    "NotImplementedError": NotImplementedError,
    "OutOfMemoryError": torch.OutOfMemoryError,
    "TypeError": TypeError,
    "ValueError": ValueError,
}

# By the number of the failed command: a poisoned tensor can be read long after its failure.
_sites: OrderedDict[int, Site] = OrderedDict()
_report_of_loss = threading.Event()
session.on_connect.append(lambda _: _sites.clear())
session.on_connect.append(lambda _: _report_of_loss.clear())


class _DeviceFailed(SessionLost, torch.AcceleratorError):
    """On a local GPU, a device-side assert is an AcceleratorError."""


class Owner(enum.IntEnum):
    """Whose code a file is. An error names the innermost frame of the highest rank."""

    FRAMEWORK = 0
    LIBRARY = 1
    USER = 2


_FRAMEWORK = tuple(os.path.dirname(str(package.__file__)) + os.sep for package in (torch, outboard))
# Other code with no file is Python's own, or written by torch.compile.
_TYPED = ("<string>", "<stdin>", "<console>", "<input>", "<python-input", "<ipython", "<doctest")
_LIBRARIES = tuple(
    folder + os.sep
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.USER_SITE)
    if folder
)


def owner_of(file: str) -> int:
    is_generated = file.startswith("<") and not file.startswith(_TYPED)
    if is_generated or file.startswith(_FRAMEWORK):
        return Owner.FRAMEWORK
    return Owner.LIBRARY if file.startswith(_LIBRARIES) else Owner.USER


def unread_error() -> RemoteError | None:
    """Return the oldest failure that nobody has seen, and count the others as seen with it."""
    failures, opened = [], session.if_open()
    for body, place in opened.link.take_failures() if opened else ():
        failure = messages.decode_reply(body)
        assert isinstance(failure, messages.Failure)
        failures.append(failure)
        _note(failure, place)
    if not failures:
        return None
    first, *later = failures
    others = ""
    if later:
        others = f"\n{len(later)} more failed after it, the last being {_describe(later[-1])}."
    return _error(first, others)


def _note(failure: messages.Failure, place: Site) -> None:
    _sites[failure.command] = place
    if len(_sites) > MAX_REMEMBERED_SITES:
        _sites.popitem(last=False)
    if failure.kind == "OutOfMemoryError":
        core.doubt_memory()
    if failure.is_mispredicted:
        session.current().corrections.distrust(failure.operation)
        core.forget_plans()


def capture_error(failure: messages.Failure, place: Site | None) -> RemoteError:
    if place:
        _note(failure, place)
    more = "\nSo the CUDA graph was not captured. Run such a call before or after the capture."
    return unread_error() or _error(failure, more)


def raise_failure(reply: bytes) -> None:
    """The core calls this after a wait, when the request or an earlier command has failed."""
    if error := unread_error():
        raise error
    failure = messages.decode_reply(reply)
    if isinstance(failure, messages.Failure):
        raise _error(failure, "\nThis tensor depends on that operation, so it has no value.")


def raise_session_lost(reason: bytes) -> NoReturn:
    if reason == b"fork":
        raise SessionLost(
            "This rgpu tensor belongs to the process that this one was forked from.",
            "Move it to the CPU before the fork, or make it in the child.",
        )
    _report_of_loss.set()
    opened = session.if_open()
    raise (_DeviceFailed if opened and opened.mender.has_device_failed else SessionLost)(
        f"The rgpu session is lost: {reason.decode(errors='replace').rstrip('.')}.",
        "\nIts tensors are gone. Run the program again, or call rgpu.reset() for a new session, "
        "and restore your last checkpoint.",
    )


def is_loss_reported() -> bool:
    return _report_of_loss.is_set()


def _describe(failure: messages.Failure) -> str:
    file, line, in_backward = _sites.get(failure.command, ("", 0, False))
    name = "A compiled graph" if failure.operation == GRAPH_OPERATION else failure.operation
    if not line:
        return f"{name} in backward()" if in_backward else name
    return f"{name} {'in the backward of' if in_backward else 'at'} {file}:{line}"


def _error(failure: messages.Failure, more: str) -> RemoteError:
    text = f"{_describe(failure)} failed on the server: {failure.text}{more}"
    return _make_error(failure.kind if failure.kind in _USUAL_TYPES else "", text)


def _make_error(kind: str, text: str) -> RemoteError:
    return _error_class(kind)(text)


@functools.cache
def _error_class(kind: str) -> type[RemoteError]:
    if not kind:
        return RemoteError

    def reduce(error: RemoteError) -> tuple[Any, ...]:  # Pickle cannot find this class by name.
        return _make_error, (kind, *error.args)

    members = {"__module__": "rgpu", "__reduce__": reduce}
    return type(f"Remote{kind}", (RemoteError, _USUAL_TYPES[kind]), members)
