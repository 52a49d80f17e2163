"""Background threads that leave all signals to the main thread."""

import signal
import threading
from collections.abc import Callable


def start_thread(job: Callable[[], object]) -> threading.Thread:
    """The main thread may be waiting for a signal, in order to pass it on to a child."""
    thread = threading.Thread(target=job, name="outboard", daemon=True)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return thread
