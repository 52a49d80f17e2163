"""Every error that a user can meet. Each says what happened, and what to do next."""

import re
from typing import NoReturn

ON_HOST = "`outboard run --on-host` runs the whole program beside the GPU."
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control codes, so that text from a user or a peer cannot drive a terminal."""
    return _CONTROL_CODES.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


class OutboardError(RuntimeError):
    """The base of outboard's errors.

    It has exactly one argument, the whole message: pickle rebuilds it from that, and libraries
    that recover from out-of-memory errors look for one.
    """

    def __init__(self, cause: str, next_step: str = "") -> None:
        super().__init__(printable(f"{cause} {next_step}" if next_step else cause))


class BadSetting(OutboardError):
    """An environment variable, an option or a stored file has a value that cannot be used."""


class BuildFailed(OutboardError):
    """The native core could not be compiled or loaded."""


class ServerUnreachable(OutboardError, ConnectionError):
    """No outboard server answered at the address."""


class Refused(OutboardError):
    """A server answered, and would not open a session."""


class CannotServe(OutboardError):
    """The server could not start."""


class CannotRun(OutboardError):
    """The program given to `outboard run` could not start."""


class ProtocolError(OutboardError):
    """The peer sent something that the protocol does not allow."""


class Unsupported(OutboardError, NotImplementedError):
    """The device cannot run this operation."""


def raise_unsupported(message: str) -> NoReturn:
    """For a pickle that raises in the process that reads it."""
    raise Unsupported(message)


class RemoteError(OutboardError):
    """An operation failed on the server. It is also an instance of the error's usual type."""

    op = ""  # The operation's name, or what the program was doing.
    remote_message = ""  # The server's own words.


class SessionLost(OutboardError):
    """The session has ended, and its tensors are gone."""


class SessionUnreachable(SessionLost):
    """The link has been down for too long for one call. The session may still exist."""


class HostUnreachable(OutboardError):
    """ssh could not log in to the host, or its connection broke."""


class CannotDeploy(OutboardError):
    """The host was reached, and no working server could be had there."""


class CannotMeet(OutboardError):
    """The ranks of a distributed job could not form a group."""


class SchedulerFailed(OutboardError):
    """A scheduler's command is missing, or refused."""


class LeaseRefused(OutboardError):
    """The GPUs cannot be had, or the lease is not the caller's to change."""


class HostUnavailable(OutboardError):
    """The lease daemon does not answer, or its database cannot be used."""


class WorkspaceFailed(OutboardError):
    """A workspace's container could not be made, started or found."""
