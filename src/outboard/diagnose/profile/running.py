"""Run a program so that its ranks trace some steps, and collect their traces."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from outboard import settings
from outboard.diagnose.profile.results import Profile, Sampler, collect
from outboard.errors import BadSetting
from outboard.process.foreground import run_program


def run_profiled(
    command: list[str], steps: int, trace: Path, keeps_stdout: bool, say: Callable[[str], None]
) -> tuple[int, Profile | None]:
    """Return the exit code and the profile. With `keeps_stdout`, the program prints to stderr."""
    sampler = Sampler()
    # Beside the trace, where other nodes can most likely write too.
    with tempfile.TemporaryDirectory(
        prefix=".outboard-", dir=trace.parent, ignore_cleanup_errors=True
    ) as folder:
        variables = {settings.PROFILE.name: f"{steps} {folder}", **settings.startup_path()}
        outputs = 2 if keeps_stdout else None, None
        code = run_program(command, variables, say, outputs, lambda _: sampler.start())
        try:
            return code, collect(Path(folder), trace, sampler.finish())
        except (BadSetting, OSError) as error:
            say(str(error) if isinstance(error, BadSetting) else f"Cannot write {trace}: {error}.")
            return code, None
