"""End the session when the program ends: soon, and without letting a failure pass unseen."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
from pathlib import Path

from outboard import settings
from outboard.device import session
from outboard.device.core import core, notify
from outboard.device.session import failures, stats
from outboard.errors import SessionLost

DRAIN_SECONDS, DRAIN_FOR_PEERS_SECONDS = 5.0, 600.0
_EXITING = "the program is exiting"


def install() -> None:
    atexit.register(_finish)


def _finish() -> bool:
    """Return whether a failure went unread. The core closes a healthy link after Python ends."""
    opened = session.if_open()
    if opened is None:
        return False
    unread, server = None, opened.server
    is_known = opened.is_loss_reported or server.reconnector.has_timed_out
    if server.link.has_unconfirmed_work() and not is_known:
        unchecked = "The program's last operations may not have run, and were not checked:"
        is_needed = opened.has_peers and not hasattr(sys, "last_value")  # That is after an error.
        seconds = DRAIN_FOR_PEERS_SECONDS if is_needed else DRAIN_SECONDS
        try:
            if server.reconnector.is_parked:
                notify(f"Warning: {unchecked} The session was parked first.")
            elif not server.link.drain(seconds):
                notify(
                    f"Warning: {unchecked} {server.reconnector.address} did not confirm them in "
                    f"{seconds:g} s. To wait for them, end with torch.rgpu.synchronize()."
                )
                server.reconnector.end(_EXITING)
        except SessionLost as loss:
            reason = str(loss).splitlines()[0]
            if server.reconnector.has_crashed:
                unread = reason
            else:
                notify(f"Warning: {unchecked} {reason}")
        except KeyboardInterrupt:
            server.reconnector.end(_EXITING)
    if settings.STATS.read():
        stats.report()
    if folder := settings.WATCH_FOLDER.read():
        stats.save(Path(folder, "remote.json"))
    if not server.link.is_connected():  # The core cannot reach it, so it would stay parked.
        server.reconnector.end(_EXITING)
    if error := failures.unread_error() or unread:
        notify(f"An operation failed, and the program never read its result.\n{error}")
        core.fail_at_exit()
    return error is not None


def watch_worker() -> None:
    """A process that multiprocessing forked leaves by os._exit, and runs no exit handlers."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _finish_worker, exitpriority=-100)


def _finish_worker() -> None:
    has_failed = _finish()
    if opened := session.if_open():
        opened.server.reconnector.end(_EXITING)
    if has_failed and sys.exception() is None:  # With an exception, it is failing anyway.
        sys.stdout.flush()
        os._exit(1)
