"""A run's supervisor inside a batch job. It is reached only by the files that it writes."""

import os
import signal
from pathlib import Path
from typing import Any

from outboard.remote.agent.runs.supervisor import END_BYTES, Supervisor

_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class JobSupervisor(Supervisor):
    def _listen_for_logins(self) -> None:
        for number in _PASSED_ON:
            signal.signal(number, lambda caught, _: self._signal(signal.Signals(caught)))
        if "SLURM_JOB_ID" in os.environ:  # Slurm sends it to every process of the job itself.
            signal.signal(signal.SIGTERM, lambda *_: None)


def serve_in_job(task: dict[str, Any]) -> None:
    """The job's own variables, such as those of its modules, lie beneath the task's."""
    given, inherited = task["variables"], dict(os.environ)
    for name in ("PATH", "PYTHONPATH"):
        is_kept = name == "PATH" or not task["is_made"]
        given[name] = ":".join(filter(None, [given[name], inherited.get(name, "") * is_kept]))
    Path(task["records"], "end.json").write_bytes(b" " * END_BYTES)  # It may have run before.
    JobSupervisor(task | {"variables": inherited | given}).serve()
