"""Turn the server's failures into exceptions that name the user's own line."""

import enum
import functools
import os
import site
import sysconfig
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

import outboard
from outboard.device import session
from outboard.device.core import Site, core
from outboard.errors import ON_HOST, RemoteError, SessionLost, Unsupported
from outboard.wire import messages
from outboard.wire.own_operations import OWN_OPERATIONS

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
    skips: dict[int, messages.Skipped] = {}  # The latest report on each hold.
    opened = session.if_open()
    for body, place in opened.server.link.take_failures() if opened else ():
        report = messages.decode_reply(body)
        if isinstance(report, messages.Skipped):
            skips[report.first_command] = report
        else:
            assert isinstance(report, messages.Failure)
            failures.append(report)
            _remember(report, place)
    if not (failures or skips):
        return None
    core.resume_updates()
    first, *later = failures or [next(iter(skips.values())).failure]
    more = "" if failures else "\nA later step still used its result."
    if later:
        more = f"\n{len(later)} more failed after it, the last being {_describe(later[-1])}."
    steps = session.current().steps.take_back(first.command, list(skips.values()))
    if skips:
        which = f"{steps} optimizer steps were" if steps > 1 else "That step was"
        more += f"\n{which} skipped: weights, buffers and optimizer state were left as they were."
    return _error(first, more)


def _remember(failure: messages.Failure, place: Site) -> None:
    sites = session.current().failure_sites
    sites[failure.command] = place
    if len(sites) > MAX_REMEMBERED_SITES:
        sites.popitem(last=False)
    if failure.kind == "OutOfMemoryError":
        core.forget_what_fitted()
    if failure.is_mispredicted:
        session.current().corrections.distrust(failure.operation)
        core.forget_plans()


def capture_error(failure: messages.Failure, place: Site | None) -> RemoteError:
    if place:
        _remember(failure, place)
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
    opened = session.if_open()
    if opened and opened.server.link.has_ended():  # Or else the tensor is an earlier session's.
        opened.is_loss_reported = True
    raise (
        _DeviceFailed if opened and opened.server.reconnector.has_device_failed else SessionLost
    )(
        f"The rgpu session is lost: {reason.decode(errors='replace').rstrip('.')}.",
        "\nIts tensors are gone. Run the program again, or call rgpu.reset() for a new session, "
        "and restore your last checkpoint.",
    )


def raise_not_capturable(activity: str) -> NoReturn:
    raise Unsupported(
        f"{activity} cannot be captured in a CUDA graph.",
        "Do it before or after the capture, and pass values through tensors that stay in place.",
    )


def _describe(failure: messages.Failure) -> str:
    opened, own = session.if_open(), OWN_OPERATIONS.get(failure.operation)
    sites: Mapping[int, Site] = opened.failure_sites if opened else {}
    file, line, in_backward = sites.get(failure.command, ("", 0, False))
    name = own.title if own else failure.operation
    if not line:
        return f"{name} in backward()" if in_backward else name
    return f"{name} {'in the backward of' if in_backward else 'at'} {file}:{line}"


def _error(failure: messages.Failure, more: str) -> RemoteError:
    # PyTorch raises this for a dtype that a kernel lacks, which is the same on the host.
    is_lacking = failure.kind == "NotImplementedError" and "not implemented for" not in failure.text
    way_out = f" {ON_HOST}" if is_lacking else ""
    text = f"{_describe(failure)} failed on the server: {failure.text}{way_out}{more}"
    error = _make_error(failure.kind if failure.kind in _USUAL_TYPES else "", text)
    error.op, error.remote_message = failure.operation, failure.text
    return error


def error_classes() -> dict[str, type[RemoteError]]:
    """Return each subclass of RemoteError that is also one of the usual types, by its name."""
    return {f"Remote{kind}": _error_class(kind) for kind in _USUAL_TYPES}


def _make_error(kind: str, text: str) -> RemoteError:
    return _error_class(kind)(text)


@functools.cache
def _error_class(kind: str) -> type[RemoteError]:
    if not kind:
        return RemoteError

    def reduce(error: RemoteError) -> tuple[Any, ...]:  # By name, it would register the device.
        return _make_error, (kind, *error.args), vars(error)

    members = {"__module__": "rgpu", "__reduce__": reduce}
    return type(f"Remote{kind}", (RemoteError, _USUAL_TYPES[kind]), members)
