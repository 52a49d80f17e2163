"""A laptop, a login host and two Slurm nodes, in network namespaces. The nodes have no sshd."""

import contextlib
import subprocess
import sys

from slurm import cluster

import network
import rig
import sshd

LOGIN = "203.0.113.1"


class Site:
    def __init__(self, laptop, host, slurm):
        self.laptop, self.host, self.slurm = laptop, host, slurm
        self.profile = f"export SLURM_CONF={slurm.variables['SLURM_CONF']}\n"

    def use(self, folder):
        (project := folder / "project").mkdir()
        self.project, self.started = project, []
        self.variables = {"XDG_DATA_HOME": folder / "data", "RGPU_TOKEN": None}
        self.host.on_login(self.profile)

    def outboard(self, *words):
        return [*self.laptop.enter, "env", "-C", self.project, *rig.OUTBOARD, *map(str, words)]

    def command(self, *words, scheduler="slurm", device="cpu", python=sys.executable):
        how = ["--host", LOGIN, *self.host.flags(port=22), "--device", device]
        how += ["--scheduler", scheduler] if scheduler else []
        return self.outboard("run", *how, "--remote-python", python, *words)

    def run(self, command):
        return rig.run(command, **self.variables)

    def runs(self, *words):
        return self.run(self.outboard("runs", *words))

    def spawn(self, command):
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        variables = rig.environment(**self.variables)
        self.started.append(subprocess.Popen(command, env=variables, text=True, **pipes))
        return self.started[-1]

    def notebook(self, *words, **how):
        variables = {"XDG_DATA_HOME": self.variables["XDG_DATA_HOME"], "RGPU_RECONNECT_SECONDS": 2}
        return sshd.Notebook(self.command(*words, "--", **how), self.project, **variables)

    def jobs(self):
        return self.slurm.output("squeue", "-h", "-p", "debug", "-o", "%i").split()

    def fill(self):
        job = self.slurm.submit("-p", "urgent", "-N2", "--exclusive", "--wrap", "sleep 300")
        self.slurm.wait_for(job, "RUNNING")
        return job

    def left_on_host(self, pattern):
        return list((self.host.home / ".local/share/outboard").glob(pattern))


@contextlib.contextmanager
def hosting_a_cluster(folder):
    for name in ("slurm", "host"):
        (folder / name).mkdir()
    with (
        network.behind_a_login_host(folder) as (laptop, login, nodes),
        cluster(login, folder / "slurm", nodes) as slurm,
        sshd.hosting(folder / "host", "ListenAddress 0.0.0.0:22", enter=login.enter) as host,
    ):
        (host.folder / "known_hosts").write_text(
            f"{LOGIN} {(host.folder / 'host.pub').read_text()}"
        )
        yield Site(laptop, host, slurm)
