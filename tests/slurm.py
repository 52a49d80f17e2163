"""A real Slurm in a network namespace: two nodes of two GPUs, with slurmdbd for its records."""

import contextlib
import json
import os
import subprocess
import time

import network
import rig

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "slurmdbd", "mariadbd", "mariadb-install-db")
SETTINGS = """
    ClusterName=rig SlurmctldHost=solo({1}) SlurmUser=root AuthType=auth/none
    CredType=cred/none StateSaveLocation={0} SlurmdSpoolDir={0}/%n SlurmctldPidFile={0}/pid
    SlurmdPidFile={0}/%n.pid GresTypes=gpu ProctrackType=proctrack/linuxproc KillWait=2
    SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides
    SchedulerParameters=batch_sched_delay=0,sched_interval=1 PriorityType=priority/multifactor
    PreemptType=preempt/partition_prio PreemptMode=REQUEUE
    AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost={1}
    AccountingStorageTRES=gres/gpu AccountingStorageEnforce=limits,safe
"""
NODES = """
NodeName=node01 {0} Port=7001 CPUs=8 RealMemory=8000 Gres=gpu:a1:2
NodeName=node02 {1} Port=7002 CPUs=8 RealMemory=8000 Gres=gpu:a1:2
PartitionName=debug Nodes=ALL Default=YES MaxTime=8:00:00 State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP
"""
DATABASE = """
    AuthType=auth/none DbdHost=localhost SlurmUser=root PidFile={0}/dbd.pid StorageUser=root
    StorageType=accounting_storage/mysql StorageHost=127.0.0.1
"""


class Cluster:
    def __init__(self, node, folder):
        self.node, self.variables = node, {"SLURM_CONF": folder / "slurm.conf"}
        self.folder = folder  # Where commands run. A test gives its own.

    def run(self, *command, **more):
        return self.node.run("env", "-C", self.folder, *command, **self.variables | more)

    def output(self, *command):
        return rig.output_of(self.run(*command))

    def job(self, *arguments):
        return self.run(*rig.OUTBOARD, "job", *arguments)

    def submit(self, *options):
        return self.output("sbatch", "--parsable", *options)

    def why(self, job):
        return json.loads(rig.output_of(self.job("why", "--json", job)))

    def state(self, job):
        return self.output("squeue", "-h", "-t", "all", "-j", job, "-o", "%T")

    def wait_for(self, job, *states):
        rig.wait_until(lambda: self.state(job) in states, rig.PATIENCE)

    def start_again(self, job, *changes):
        """Skip a requeued job's delay. Slurm kills one that starts in the second when it ended."""
        self.wait_for(job, "PENDING")
        time.sleep(1.1)
        self.output("scontrol", "update", f"JobId={job}", "StartTime=now", *changes)

    def log(self, job):
        file = self.folder / f"slurm-{job}.out"
        return file.read_text() if file.exists() else ""

    def result(self, job):
        self.wait_for(job, "COMPLETED", "FAILED")
        return self.log(job)

    def clear(self):
        self.run("scancel", "--user=root")
        rig.wait_until(lambda: not self.output("squeue", "-h"))


@contextlib.contextmanager
def cluster(node, folder, apart=()):
    """With `apart`, alpha and beta are the nodes, and `node` is only their login host."""
    network.needs(*PROGRAMS)
    for number in range(2):
        os.mknod(folder / f"gpu{number}", 0o20666, os.makedev(1, 3))
        (folder / f"node0{number + 1}").mkdir()
    (folder / "gres.conf").write_text(f"Name=gpu Type=a1 File={folder}/gpu[0-1]\n")
    places = [f"NodeHostname={name} NodeAddr={name}" for name in ("alpha", "beta")]
    places = places if apart else ["NodeHostname=solo NodeAddr=127.0.0.1"] * 2
    settings = SETTINGS.format(folder, "192.0.2.9" if apart else "127.0.0.1").split()
    (folder / "slurm.conf").write_text("\n".join(settings) + NODES.format(*places))
    (folder / "slurmdbd.conf").touch(0o600)
    (folder / "slurmdbd.conf").write_text("\n".join(DATABASE.format(folder).split()))
    slurm = Cluster(node, folder)
    with contextlib.ExitStack() as stack:

        def start(name, *arguments, on=node):
            log = stack.enter_context((folder / f"{name}.log").open("a"))
            command = [*on.enter, f"/usr/sbin/{name}", *arguments]
            variables = rig.environment(**slurm.variables)
            daemon = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        store = ("--no-defaults", "--user=root", f"--datadir={folder}/records")
        store += ("--innodb-log-file-size=4M", "--innodb-flush-log-at-trx-commit=0")
        slurm.output("mariadb-install-db", *store, "--skip-test-db")
        start("mariadbd", *store, f"--socket={folder}/sql", "--skip-grant-tables")
        rig.wait_until((folder / "sql").exists)
        start("slurmdbd", "-D")
        rig.wait_until(lambda: not slurm.run("sacctmgr", "-i", "add", "cluster", "rig").returncode)
        start("slurmctld", "-D")
        for name, on in zip(("node01", "node02"), apart or (node, node), strict=True):
            start("slurmd", "-D", "-N", name, on=on)
        rig.wait_until(lambda: slurm.run("sinfo", "-h", "-o", "%t").stdout.split() == ["idle"])
        try:
            yield slurm
        finally:
            slurm.clear()
