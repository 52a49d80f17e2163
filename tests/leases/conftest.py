import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import rig
from outboard import settings

# It first runs a command as root, for its imports: another user may not read this Python's files.
AS_USER = """
import contextlib, encodings.utf_8_sig, io, os, sys
from outboard.cli import host, lease, main
uid, arguments = int(sys.argv[1]), sys.argv[2:]
for sys.argv[1:] in (["lease", "--gpus", "0", "true"], ["host", "drain", "--deadline", "0"]):
    with contextlib.suppress(SystemExit), contextlib.redirect_stderr(io.StringIO()):
        main.main()
sys.argv[1:] = arguments
os.setgroups([]); os.setgid(uid); os.setuid(uid); os.chdir("/")
main.main()
"""


class Host:
    def __init__(self, machine, folder):
        self.machine, self.folder, self.daemon, self._started = machine, folder, None, []

    def command(self, arguments, user):
        if user is not None and os.getuid() != 0:
            rig.lacking("root, to be two users")
        start = rig.OUTBOARD if user is None else [sys.executable, "-c", AS_USER, user]
        return list(map(str, [*start, *arguments]))

    def run(self, *arguments, user=None):
        return rig.run(self.command(arguments, user), **self.machine.variables)

    def start(self, *arguments, user=None):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        variables = rig.environment(**self.machine.variables)
        self._started.append(
            psutil.Popen(self.command(arguments, user), env=variables, text=True, **pipes)
        )
        return self._started[-1]

    def hold(self, *flags, user=None):
        """Start a command that prints its GPUs and its id, and ends with its stdin."""
        return self.start(
            "lease",
            *flags,
            "--",
            "sh",
            "-c",
            "echo $CUDA_VISIBLE_DEVICES $$; read _; exit 7",
            user=user,
        )

    def serve(self, settings=None):
        config = self.machine.variables["OUTBOARD_HOST_CONFIG"] = self.folder / "host.toml"
        if settings is not None:
            config.write_text(
                f'version = 1\nsocket = "{self.folder}/s"\ndatabase = '
                f'"{self.folder}/db"\n{settings}'
            )
        self.daemon = self.start("host", "serve")
        assert self.daemon.stdout.readline().startswith("LISTENING"), self.daemon.stderr.read()

    def status(self):
        return self.machine.json("host", "status")[1]

    def close(self):
        for process in self._started:
            with contextlib.suppress(psutil.Error):
                process.kill()
            with contextlib.suppress(ValueError, OSError):
                process.stdin.close()
            process.wait()


@pytest.fixture
def host(machine):
    if settings.HOST_CONFIG.default.exists():
        pytest.skip("this machine has a lease daemon of its own")
    folder = Path(tempfile.mkdtemp())  # Short enough for a socket, and open to other users.
    folder.chmod(0o755)
    made = Host(machine, folder)
    yield made
    made.close()
    shutil.rmtree(folder)
