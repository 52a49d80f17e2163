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
from outboard.device.patches import model_state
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
# Code with no file is the user's, as in a notebook. These are Python's own, and what FX traced.
_FROZEN, _TRACED = "<frozen ", "<eval_with_key>"
_LIBRARIES = tuple(
    folder + os.sep
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.USER_SITE)
    if folder
)


def owner_of(file: str) -> int:
    if file.startswith((*_FRAMEWORK, _FROZEN)):
        return Owner.FRAMEWORK
    return Owner.LIBRARY if file.startswith((*_LIBRARIES, _TRACED)) else Owner.USER


def unread_error() -> RemoteError | None:
    """Return the oldest failure that nobody has seen, and count the others as seen with it."""
    failures: list[messages.Failure] = []
    skips: dict[int, messages.Skipped] = {}  # The last word on each hold.
    opened = session.if_open()
    for body, place in opened.link.take_failures() if opened else ():
        news = messages.decode_reply(body)
        if isinstance(news, messages.Skipped):
            skips[news.first_command] = news
        else:
            assert isinstance(news, messages.Failure)
            failures.append(news)
            _note(news, place)
    if not (failures or skips):
        return None
    core.resume_updates()
    first, *later = failures or [next(iter(skips.values())).failure]
    more = "" if failures else "\nA later step still used its result."
    if later:
        more = f"\n{len(later)} more failed after it, the last being {_describe(later[-1])}."
    steps = model_state.take_back(first.command, list(skips.values()))
    if skips:
        which = f"{steps} optimizer steps were" if steps > 1 else "That step was"
        more += f"\n{which} skipped: weights, buffers and optimizer state were left as they were."
    return _error(first, more)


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
        core.resume_updates()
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
    error = _make_error(failure.kind if failure.kind in _USUAL_TYPES else "", text)
    error.op, error.remote_message = failure.operation, failure.text
    return error


def _make_error(kind: str, text: str) -> RemoteError:
    return _error_class(kind)(text)


@functools.cache
def _error_class(kind: str) -> type[RemoteError]:
    if not kind:
        return RemoteError

    def reduce(error: RemoteError) -> tuple[Any, ...]:  # Pickle cannot find this class by name.
        return _make_error, (kind, *error.args), vars(error)

    members = {"__module__": "rgpu", "__reduce__": reduce}
    return type(f"Remote{kind}", (RemoteError, _USUAL_TYPES[kind]), members)
