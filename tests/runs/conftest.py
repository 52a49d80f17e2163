import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

import network
import rig
from outboard.process.table import Processes
from sshd import hosting

AS_IT_IS = ("--device", "cpu", "--remote-python", sys.executable)


class Laptop:
    """A project's folder, and the commands that are given in it."""

    def __init__(self, host, folder):
        self.host, self.port, self.started = host, None, []
        self.root = folder / "my 'project' 实验"
        self.root.mkdir()
        self.variables = {"XDG_DATA_HOME": folder / "data", "RGPU_TOKEN": None}
        self.variables["RGPU_OPSERVER"] = None

    def write(self, path, text=""):
        (file := self.root / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return file

    def read(self, path):
        return (self.root / path).read_text()

    def git(self, *words):
        who = ("-c", "user.name=t", "-c", "user.email=t@example.com")
        subprocess.run(["git", *who, *words], cwd=self.root, check=True, capture_output=True)

    def command(self, *arguments, how=AS_IT_IS):
        return self.host.run_command("--on-host", *how, *arguments, port=self.port)

    def run(self, *arguments, how=AS_IT_IS, cwd=".", **more):
        command = self.command(*arguments, how=how)
        return rig.run(command, cwd=self.root / cwd, **self.variables | more)

    def python(self, source, *options, **more):
        return self.run(*options, "--", "python", "-c", textwrap.dedent(source), **more)

    def detach(self, *arguments):
        return rig.output_of(self.run("--detach", *arguments)).splitlines()[-1]

    def spawn(self, command, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"text": True, "start_new_session": True, **pipes, **options}
        variables = rig.environment(**self.variables)
        self.started.append(psutil.Popen(command, cwd=self.root, env=variables, **options))
        return self.started[-1]

    def runs(self, *arguments, **more):
        """These are given in another folder, with no option for ssh."""
        return rig.run([*rig.OUTBOARD, "runs", *arguments], cwd="/", **self.variables | more)

    def listed(self):
        return json.loads(rig.output_of(self.runs("list", "--json")))["runs"]

    def on_host(self, pattern):
        return list((self.host.home / ".local/share/outboard/deploy").glob(pattern))

    def await_end(self, name):
        rig.wait_until(lambda: self.on_host(f"runs/{name}/end.json")[0].read_text().strip())

    def close(self):
        for process in self.started:
            if process.poll() is None:
                process.kill()
                process.wait()
        for record in self.on_host("runs/*/program.json"):
            fields = json.loads(record.read_text())
            if fields["birth"] and fields["birth"] == Processes().birth(fields["pid"]):
                os.killpg(fields["pid"], 9)


@pytest.fixture(scope="module")
def shared_host(tmp_path_factory):
    """It forwards nothing, and allows one session for each login."""
    rules = ("AllowTcpForwarding no", "AllowStreamLocalForwarding no", "MaxSessions 1")
    with hosting(tmp_path_factory.mktemp("host"), *rules) as host:
        yield host


@pytest.fixture
def laptop(shared_host, tmp_path):
    shared_host.on_login("printf 'Welcome, with no end of line'; export OF_THE_HOST=yes")
    made = Laptop(shared_host, tmp_path)
    yield made
    made.close()


@pytest.fixture
def alone(tmp_path, tmp_path_factory):
    """A laptop with a host to itself."""
    with hosting(tmp_path_factory.mktemp("host")) as host:
        made = Laptop(host, tmp_path)
        yield made
        made.close()


@pytest.fixture
def old_host(tmp_path, tmp_path_factory):
    """Yield a laptop, and its host's only Python: a real 3.10 with no ensurepip and no packages."""
    network.needs("unshare")
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    found = [os.environ.get("TEST_OLD_PYTHON"), *pyenv.glob("versions/3.10*/bin/python3.10")]
    real = next(filter(None, [*found, shutil.which("python3.10", path="/usr/bin")]), None)
    if not real or os.geteuid() != 0:
        pytest.skip("needs root, and a Python 3.10 from pyenv, the system or TEST_OLD_PYTHON")
    library = Path(real).resolve().parent.parent / "lib/python3.10"
    (old := tmp_path / "bin/python3").parent.mkdir()
    old.symlink_to(real)
    newer = ["/usr/bin/python3", *Path("/usr/bin").glob("python3.1[1-9]"), "/opt/conda/bin/python3"]
    hiding = [
        f"mount --bind /dev/null {path}"
        for path in {Path(each).resolve() for each in newer} - {Path(real).resolve()}
        if path.exists()
    ]
    folders = (library / "ensurepip", library / "site-packages")
    hiding += [f"mount -t tmpfs none {folder}" for folder in folders if folder.exists()]
    enter = ["unshare", "--mount", "sh", "-c", " && ".join([*hiding, 'exec "$@"']), "sh"]
    with hosting(tmp_path_factory.mktemp("host"), enter=enter) as host:
        made = Laptop(host, tmp_path)
        yield made, old
        made.close()
        host.deploy("--stop")
