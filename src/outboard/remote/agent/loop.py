"""Answer the client's requests: one line of JSON each, until its side of ssh closes."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from outboard.errors import OutboardError
from outboard.remote.agent import facts, installing, removing, serving
from outboard.remote.agent.base import tell

MAX_REQUEST_CHARS = 16 << 20
_REQUESTS: tuple[Callable[..., Any], ...] = (
    *(facts.facts, installing.try_lock, installing.unlock, installing.put_code, installing.locate),
    *(installing.versions, installing.is_made, installing.make_environment),
    *(installing.add_packages, serving.survey, serving.remember, serving.start, serving.logs),
    *(serving.stop, serving.stop_all, serving.hold, serving.watch, serving.doctor),
    *(serving.uses_leases, serving.await_listening),
    *(removing.check_removal, removing.remove, removing.delete_unsorted_uploads),
)


def serve() -> None:
    functions = {function.__name__: function for function in _REQUESTS}
    if sys.platform != "linux":
        tell("problem", [f"The host runs {sys.platform}.", "Outboard deploys only to Linux."])
        return
    os.umask(0o077)
    tell("done", None)
    while line := sys.stdin.readline(MAX_REQUEST_CHARS):
        if not line.strip():  # An empty line only ends a `watch`.
            continue
        name, *arguments = json.loads(line)
        try:
            tell("done", functions[name](*arguments))
        except OutboardError as error:
            tell("problem", [str(error), ""])
        except BrokenPipeError:
            return
        except OSError as error:
            tell("problem", [f"On the host: {error}.", "Put that right, and deploy again."])
