"""`outboard run --scheduler`: a laptop, a login host and two nodes, each in a network of its own."""

import contextlib
import json
import re
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
from slurm import cluster

import network
import rig
import sshd

pytestmark = pytest.mark.slow
LOGIN = "203.0.113.1"
SAVING = """
import os, signal, time
run = os.environ.get("SLURM_RESTART_COUNT", "0")
signal.signal(signal.SIGUSR1, lambda *_: (open(f"saved-{run}", "w").close(), exit()))
print("ready", run, os.uname().nodename, os.environ["SECRET"])
time.sleep(99)
"""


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
        self.started.append(psutil.Popen(command, env=variables, text=True, **pipes))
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

    def start_again_now(self, job):
        self.slurm.wait_for(job, "PENDING")
        self.slurm.output("scontrol", "update", f"JobId={job}", "StartTime=now")

    def left_on_host(self, pattern):
        return list((self.host.home / ".local/share/outboard").glob(pattern))


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folders = (tmp_path_factory.mktemp(name) for name in ("network", "slurm", "host"))
    with contextlib.ExitStack() as stack:
        laptop, login, nodes = stack.enter_context(network.behind_a_login_host(next(folders)))
        slurm = stack.enter_context(cluster(login, next(folders), nodes))
        listening = "ListenAddress 0.0.0.0:22"
        host = stack.enter_context(sshd.hosting(next(folders), listening, enter=login.enter))
        key = (host.folder / "host.pub").read_text()
        (host.folder / "known_hosts").write_text(f"{LOGIN} {key}")
        yield Site(laptop, host, slurm)


@pytest.fixture
def site(running, tmp_path):
    running.use(tmp_path)
    yield running
    for process in running.started:
        process.kill()
        process.communicate()
    left = running.jobs()
    running.slurm.clear()
    assert not left


def until(stream, words):
    lines = []
    for line in stream:
        lines.append(line)
        if words in line:
            return "".join(lines)
    raise AssertionError("".join(lines))


def test_a_program_here_waits_its_turn_and_uses_a_nodes_gpus(site):
    other = site.fill()
    source = """if 1:
        import torch
        x = torch.arange(3e6)
        print(torch.cuda.device_count(), torch.equal((x.cuda(1) + 1).cpu(), x + 1))
    """
    options = ("--gpus=2", "--time=10m", "--ram=1G", "--queue=debug")
    run = site.spawn(site.command(*options, "--", sys.executable, "-c", source))
    until(run.stderr, "It is number 1.")
    (job,) = site.jobs()
    record = site.slurm.output("scontrol", "show", "job", job)
    assert all(f in record for f in ("gres/gpu=2", "TimeLimit=00:10:00", "mem=1G", "cpu=8")), record
    site.slurm.output("scancel", other)
    assert run.communicate(timeout=rig.PATIENCE)[0] == "2 True\n"
    assert not site.left_on_host("deploy/jobs/*")


def test_a_detached_program_on_two_nodes_is_listed_while_it_waits(site):
    (site.project / "train.py").write_text(
        "import os, torch, outboard\nrank = outboard.init_distributed()[0]\n"
        "torch.distributed.all_reduce(x := torch.ones(()))\n"
        "open(f'rank{rank}', 'w').write(f'{os.uname().nodename} {x:g}')"
    )
    other = site.fill()
    done = site.run(site.command("--nodes=2", "--gpus=2", "--on-host", "--detach", "train.py"))
    name = rig.output_of(done)
    (listed,) = json.loads(site.runs("list", "--json").stdout)["runs"]
    assert (listed["state"], [listed["job"]]) == ("queued", site.jobs())
    assert "It is number 1" in listed["why"]
    site.slurm.output("scancel", other)
    rig.output_of(site.runs("attach", name))
    made = [(site.project / f"rank{rank}").read_text() for rank in range(4)]
    assert made == ["alpha 4", "alpha 4", "beta 4", "beta 4"]


@pytest.mark.parametrize(
    ("options", "is_queued"),
    [
        ([], True),
        (["--on-host"], True),
        (["--on-host"], False),
        (["--on-host", "--nodes=2"], False),
    ],
)
def test_ctrl_c_ends_the_job(site, options, is_queued):
    if is_queued:
        site.fill()
    run = site.spawn(site.command(*options, "--", "sh", "-c", "echo ready; exec sleep 99"))
    until(run.stderr, "is pending") if is_queued else until(run.stdout, "ready")
    run.send_signal(signal.SIGINT)
    assert run.wait(15) != 0 and not site.jobs(), run.stderr.read()


def test_a_program_on_the_host_gets_the_warning_runs_again_and_keeps_its_files(site):
    (site.project / "saving.py").write_text(SAVING)
    run = site.spawn(site.command("--on-host", "--requeue=1", "--env=SECRET=hunter2", "saving.py"))
    for number in (0, 1):
        assert re.fullmatch(f"ready {number} (alpha|beta) hunter2\n", until(run.stdout, "ready"))
        (job,) = site.jobs()
        site.slurm.output("scancel", "--batch", "--signal=USR1", job)
        if number == 0:
            site.start_again_now(job)
    assert run.wait(rig.PATIENCE) == 0, run.stderr.read()
    assert sorted(path.name for path in site.project.glob("saved-*")) == ["saved-0", "saved-1"]
    assert not site.left_on_host("deploy/jobs/*/task")


def test_training_outlives_its_time_limit_and_a_preemption_with_the_same_bits(site):
    with site.notebook("--requeue=2") as notebook:
        expected = notebook.ask("begin() and train(10)")
        notebook.ask("begin()")
        (job,) = site.jobs()
        site.slurm.output("scancel", "--batch", "--signal=USR1", job)
        site.start_again_now(job)
        notebook.ask("train(5)")
        other = site.fill()
        notebook.type("train(5)")
        site.start_again_now(job)
        rig.wait_until(lambda: "come free" in notebook.errors() or "down" in notebook.errors())
        site.slurm.output("scancel", other)
        assert notebook.read() == expected and notebook.errors().count("Restored") == 2


def test_a_job_ends_when_its_laptop_sleeps_and_one_command_gives_another(site):
    site.host.on_login(f"{site.profile}export RGPU_SESSION_GRACE=0.2")
    with site.notebook() as notebook:
        expected = notebook.rehearse()
        site.laptop.shell("ip link set eth0 down")
        try:
            next(child for child in notebook.process.children() if child.name() == "ssh").kill()
            rig.wait_until(lambda: not site.jobs())
        finally:
            site.laptop.shell("ip link set eth0 up")
        rig.wait_until(lambda: "To submit one" in notebook.errors())
        notebook.type("train(5)")
        command = shlex.split(re.findall("To submit one: outboard (.*)", notebook.errors())[0])
        assert not site.jobs()
        rig.output_of(site.run(site.outboard(*command)))
        assert notebook.read() == expected
    assert not site.left_on_host("parked/*/*")


def test_nothing_is_submitted_unasked_and_a_refusal_is_told(site):
    for place in ([], ["--on-host"]):
        done = site.run(site.command(*place, "--", "true", scheduler=None, device="cuda"))
        assert done.returncode == 1 and "outboard run --scheduler slurm --host" in done.stderr
        done = site.run(site.command(*place, "--queue=nosuch", "--", "true"))
        assert done.returncode == 1 and "invalid partition" in done.stderr
    assert site.run(site.command("--time=1h", "--", "true", scheduler=None)).returncode == 2
    assert not json.loads(site.runs("list", "--json").stdout)["runs"]


def test_torch_is_chosen_for_the_nodes_driver_which_is_looked_at_once(site, machine, tmp_path):
    machine.has("", system="driver=550.54.14")
    mock = " ".join(f"{k}={machine.variables[k]}" for k in ("LD_LIBRARY_PATH", "MOCK_NVML"))
    profile = tmp_path / "lab.toml"
    profile.write_text(f'version = 1\nscheduler = "slurm"\nsetup = ["export {mock}"]')
    index = f"--index-url=file://{tmp_path}/empty"
    command = site.command(f"--site={profile}", index, "--", "true", device="cuda", python="")
    first, second = (site.run(command).stderr for _ in range(2))
    assert "looks at a node" in first and "looks at a node" not in second
    assert all("+cu126 for driver 550.54.14" in said for said in (first, second)), first


PBS = {
    "qsub": 'PBS_JOBID=7.pbs setsid bash "$3" >"$2" 2>&1 & echo $! >~/job; echo 7.pbs',
    "qstat": '[ "$1" = -f ] && grep -qs ") [^Z]" /proc/$(cat ~/job)/stat && echo "  job_state = R"'
    " || { echo qstat: Unknown Job Id; exit 153; }",
    "qdel": "kill $(cat ~/job)",
    "ssh": 'shift 5; exec sh -c "echo Welcome; $1"',
}


def test_pbs_by_simulation(site, tmp_path):
    (tools := tmp_path / "bin").mkdir()
    for name, line in PBS.items():
        (tools / name).write_text(f"#!/bin/sh\n{line}\n")
        (tools / name).chmod(0o755)
    site.host.on_login(f"PATH={tools}:$PATH")
    with site.notebook(scheduler="pbs") as notebook:
        assert notebook.rehearse() == notebook.ask("train(5)")
    done = site.run(site.command("--on-host", "--", "sh", "-c", "echo $PBS_JOBID", scheduler="pbs"))
    assert rig.output_of(done) == "7.pbs"
