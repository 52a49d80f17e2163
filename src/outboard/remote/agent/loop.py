"""Answer the laptop's requests, until its side of ssh closes."""

import contextlib
import errno
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from outboard.errors import OutboardError
from outboard.remote.agent import (
    channel,
    environments,
    facts,
    in_jobs,
    installing,
    jobs,
    removing,
    serving,
    sessions,
    spawning,
)
from outboard.remote.agent.base import ROOT
from outboard.remote.agent.channel import tell
from outboard.remote.agent.runs import following, receiving, results, starting

_REQUESTS: tuple[Callable[..., Any], ...] = (
    *(facts.facts, facts.free_bytes, facts.has_library, spawning.uses_leases),
    *(installing.try_lock, installing.unlock, installing.find_code, installing.put_code),
    *(installing.install_python, environments.inspect, environments.find_python),
    *(environments.find_environment, environments.make_environment, environments.find_packages),
    *(environments.add_packages, environments.make_program_environment),
    environments.doubt_environment,
    *(serving.survey, serving.remember, serving.start, serving.await_listening, serving.logs),
    *(serving.stop, serving.stop_all, serving.hold, serving.watch, serving.doctor),
    *(sessions.list_sessions, sessions.end_session, sessions.end_all_sessions, serving.has_died),
    *(sessions.list_parked, sessions.why_lost, sessions.delete_parked),
    *(removing.check_removal, removing.remove, removing.delete_unsorted_uploads),
    *(receiving.compare, receiving.offer, starting.start_run, starting.await_start),
    *(following.list_runs, following.follow, following.stop_run, following.remove_run),
    *(results.list_results, results.send_results, results.note_fetched),
    *(jobs.scheduler_of, jobs.login_variables, jobs.ask_scheduler, jobs.remove_job),
    *(in_jobs.node_facts, in_jobs.look_at_node, in_jobs.start_job_server, in_jobs.submit_again),
    *(in_jobs.await_change, in_jobs.relay_socket, in_jobs.relay_problem, in_jobs.stop_job_servers),
)
# These get no answer, unless they fail.
_NOTICES: tuple[Callable[..., Any], ...] = (receiving.put, following.control)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def serve() -> None:
    functions = {function.__name__: function for function in (*_REQUESTS, *_NOTICES)}
    if sys.platform != "linux":
        tell("problem", [f"The host runs {sys.platform}.", "Outboard deploys only to Linux."])
        return
    spawning.keep_files_private()
    threading.Thread(target=channel.beat, daemon=True).start()
    tell("done", None)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            name, arguments, data = channel.receive()
            if name != "interrupt":  # That only ends a `watch`.
                _answer(functions[name], arguments if data is None else [*arguments, data])
    os._exit(0)  # A thread may be writing to a laptop that has gone.


def _answer(function: Callable[..., Any], arguments: list[Any]) -> None:
    try:
        answer = function(*arguments)
        if function not in _NOTICES:
            tell("done", answer)
    except OutboardError as error:
        tell("problem", [str(error), ""])
    except BrokenPipeError:
        raise
    except OSError as error:
        step = "Put that right, and try again."
        if error.errno in _NO_ROOM or not os.path.isdir(ROOT):
            step = (
                f"Outboard must write to the disk of {ROOT.parent}. Free some space there, as with "
                "`outboard runs remove`, or export XDG_DATA_HOME, XDG_CACHE_HOME and "
                "XDG_CONFIG_HOME at the top of the host's ~/.bashrc, to a disk that has room."
            )
        tell("problem", [f"On the host: {error}.", step])
    except EOFError:
        raise
    except Exception:  # To die would look like a broken link, and be tried again.
        tell("problem", [f"Outboard failed on the host:\n{traceback.format_exc(-3)}", "Report it."])
