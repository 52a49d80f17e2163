"""A real sshd on a loopback port, whose logins get a home folder of their own."""

import contextlib
import json
import os
import secrets
import select
import shutil
import socket
import subprocess
import sys

import psutil

import network
import rig

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


class Host:
    def __init__(self, folder, port):
        self.folder, self.port, self.home = folder, port, folder / "it's my home"
        self.options = [
            *("BatchMode=yes", "IdentitiesOnly=yes", "IdentityAgent=none", "ProxyJump=none"),
            f"UserKnownHostsFile={folder}/known_hosts",
        ]

    def flags(self, key="id", port=None):
        options = [word for option in self.options for word in ("-o", option)]
        return ["--ssh-port", str(port or self.port), "-i", str(self.folder / key), *options]

    def trust(self, port):
        """Know this host's key at the port of a relay too."""
        with (self.folder / "known_hosts").open("a") as known:
            known.write(f"[127.0.0.1]:{port} {(self.folder / 'host.pub').read_text()}")

    def on_login(self, lines):
        """Run these lines of shell at each login, as a profile would."""
        (self.folder / "profile").write_text(lines)

    def deploy_command(self, *arguments, **how):
        return [*rig.OUTBOARD, "deploy", "127.0.0.1", *self.flags(**how), *map(str, arguments)]

    def deploy(self, *arguments, input="", **how):
        return rig.run(self.deploy_command(*arguments, **how), input=input, RGPU_TOKEN=None)

    def run_command(self, *arguments, **how):
        flags = self.flags(**how)
        return [*rig.OUTBOARD, "run", "--host", "127.0.0.1", *flags, *map(str, arguments)]

    def run(self, source, *arguments):
        command = self.run_command("--", sys.executable, "-c", source, *arguments)
        return rig.run(command, RGPU_TOKEN=None, RGPU_OPSERVER=None)

    def status(self):
        return json.loads(self.deploy("--status", "--json").stdout)

    def logins(self):
        return (self.folder / "log").read_text().count("Accepted publickey")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


@contextlib.contextmanager
def hosting(folder, *settings, enter=()):
    if not SSHD or not shutil.which("ssh"):
        rig.lacking("sshd and ssh")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    host = Host(folder, free_port())
    host.home.mkdir()
    host.on_login("")
    for key in ("host", "id", "stranger"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
        )
    (folder / "known_hosts").write_text(
        f"[127.0.0.1]:{host.port} {(folder / 'host.pub').read_text()}"
    )
    (folder / "login").write_text(
        f'export HOME="{host.home}" OMP_NUM_THREADS=1 SLURM_CONF=/dev/null; cd\n'
        f'. {folder}/profile\neval "$SSH_ORIGINAL_COMMAND"\n'
    )
    lines = [
        *settings,  # sshd keeps the first value of each.
        *(f"ListenAddress 127.0.0.1:{host.port}", f"HostKey {folder}/host", "PidFile none"),
        *(f"AuthorizedKeysFile {folder}/id.pub", "AuthenticationMethods publickey", "UsePAM no"),
        *("StrictModes no", "PermitUserRC no", f"SetEnv HOME={folder}"),
        f"ForceCommand sh {folder}/login",
    ]
    (folder / "config").write_text("\n".join(lines))
    (folder / "log").touch()
    daemon = psutil.Popen([*enter, SSHD, "-D", "-f", folder / "config", "-E", folder / "log"])
    try:
        rig.wait_until(lambda: "listening" in (folder / "log").read_text())
        yield host
    finally:
        host.on_login("")
        if not enter:
            host.deploy("--stop", "--remote-python", sys.executable)
        daemon.terminate()
        daemon.wait()


@contextlib.contextmanager
def hosting_with_password(folder):
    """Yield a host and its password, which exists only in that sshd's own view of /etc/shadow."""
    network.needs("unshare", "openssl")
    if os.geteuid() != 0:
        rig.lacking("root, to check a password")
    password = secrets.token_hex(16)
    hashed = rig.output_of(rig.run(["openssl", "passwd", "-6", "-stdin"], input=password))
    (folder / "shadow").write_text(f"root:{hashed}:20000:0:99999:7:::\n")
    mount = f'mount --bind {folder}/shadow /etc/shadow && exec "$@"'
    rules = ("AuthenticationMethods any", "PasswordAuthentication yes", "PermitRootLogin yes")
    with hosting(folder, *rules, enter=["unshare", "--mount", "sh", "-c", mount, "sh"]) as host:
        host.options.remove("BatchMode=yes")
        try:
            yield host, password
        finally:
            host.deploy("--stop", "--remote-python", sys.executable)


class Notebook:
    """A program on the laptop that runs each line that it is given, and prints its value."""

    SOURCE = """
import sys, torch, rgpu
def train(steps):
    global weight
    for _ in range(steps):
        weight = weight * 0.5 + torch.rand(3, device="rgpu")
    return weight.tolist()
def begin():
    global weight
    torch.manual_seed(0)
    weight = torch.zeros(3, device="rgpu")
    return train(5)
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except rgpu.SessionLost as loss:
        print(type(loss).__name__, " ".join(str(loss).split()), flush=True)
"""

    def __init__(self, command, folder, **variables):
        self._errors = folder / f"{secrets.token_hex(4)}.errors"
        with self._errors.open("w") as errors:
            self.process = psutil.Popen(
                [*command, sys.executable, "-c", self.SOURCE],
                env=rig.environment(RGPU_TOKEN=None, **variables),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.terminate()
        self.process.communicate()

    def errors(self):
        return self._errors.read_text()

    def type(self, line):
        print(line, file=self.process.stdin, flush=True)

    def read(self):
        assert select.select([self.process.stdout], [], [], rig.PATIENCE)[0], self.errors()
        line = self.process.stdout.readline()
        assert line, self.errors()
        return line.strip()

    def ask(self, line):
        self.type(line)
        return self.read()

    def rehearse(self):
        """Return what `train(5)` gives next, if nothing is lost."""
        expected = self.ask("begin() and train(5)")
        self.ask("begin()")
        return expected
