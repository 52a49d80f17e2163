"""`outboard run --scheduler`: a laptop, a login host and two nodes, in network namespaces."""

import json
import re
import shlex
import signal
import sys

import pytest
from login_host import hosting_a_cluster

import rig

pytestmark = pytest.mark.slow
SAVING = """
import os, signal, time
run = os.environ.get("SLURM_RESTART_COUNT", "0")
signal.signal(signal.SIGUSR1, lambda *_: (open(f"saved-{run}", "w").close(), exit()))
print("ready", run, os.uname().nodename, os.environ["SECRET"])
time.sleep(99)
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with hosting_a_cluster(tmp_path_factory.mktemp("site")) as site:
        yield site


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
            site.slurm.start_again(job)
    assert run.wait(rig.PATIENCE) == 0, run.stderr.read()
    assert sorted(path.name for path in site.project.glob("saved-*")) == ["saved-0", "saved-1"]
    assert not site.left_on_host("deploy/jobs/*/task")


def test_training_outlives_its_time_limit_and_a_preemption_with_the_same_bits(site):
    with site.notebook("--requeue=2") as notebook:
        expected = notebook.ask("begin() and train(10)")
        notebook.ask("begin()")
        (job,) = site.jobs()
        if rig.IS_FULL:  # Slurm then sends the warning itself, within half a minute.
            site.slurm.output("scontrol", "update", f"JobId={job}", "TimeLimit=2")
        else:
            site.slurm.output("scancel", "--batch", "--signal=USR1", job)
        site.slurm.start_again(job, "TimeLimit=60")
        notebook.ask("train(5)")
        other = site.fill()
        notebook.type("train(5)")
        site.slurm.start_again(job)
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
