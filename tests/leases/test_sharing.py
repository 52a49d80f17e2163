"""What a lab meets on a shared host, with the real daemon and several users."""

import json
import os
import re
import sys
import tarfile

import pytest
from prometheus_client.parser import text_string_to_metric_families

import network
import rig
import sshd
from mock_gpus import FULL, uuid_of
from outboard.cli import main
from outboard.cli.helping import EXAMPLES

ANN, BOB = 5001, 5002
RELEASE = "0109963"


def granted(process):
    gpus, pid = process.stdout.readline().split()
    return gpus, int(pid)


@pytest.mark.slow
def test_nothing_picks_a_gpu_that_is_leased_or_drained(host):
    host.machine.has("", "", "used=16300", contexts={2: FULL})
    host.serve("")
    granted(host.hold(user=ANN))
    rig.output_of(host.run("host", "drain", 1))
    failing = ["sh", "-c", "echo ran; echo CUDA error: out of memory; exit 1"]
    done = host.machine.run("watch", "--retry", "--", *failing, CUDA_VISIBLE_DEVICES=2)
    assert done.stdout.count("ran") == 1 and "held by 5001" in done.stderr
    host.machine.has("", "", "")
    assert host.machine.json("gpus")[1]["working"] == [2]
    line = rig.output_of(host.run("launch", "--dry-run", "true"))
    assert line.startswith(f"CUDA_VISIBLE_DEVICES={uuid_of(2)} ") and "per-node=1" in line
    source = "from outboard.diagnose.serving import working_first as w; print(w()[0])"
    assert re.findall("GPU-[-0-9]+", rig.python(source, **host.machine.variables).stdout) == [
        uuid_of(2)
    ]


@pytest.mark.slow
def test_a_gpu_that_is_hidden_from_a_job_is_not_called_faulty(host):
    host.machine.has("", "")
    inside = host.run("lease", "--", *rig.OUTBOARD, "host", "status", "--json")
    assert [gpu["state"] for gpu in json.loads(inside.stdout)["gpus"]] == ["leased", "hidden"]


def test_a_daemon_that_a_lease_leaves_behind_is_stopped(host, tmp_path):
    host.machine.has("")
    host.serve("")
    line = f"setsid -f sh -c 'echo $$ >{tmp_path}/pid; exec sleep 99' >/dev/null 2>&1"
    rig.output_of(host.run("lease", "--", "sh", "-c", f"{line}; sleep 0.1"))
    rig.wait_until(lambda: not host.status()["leases"])
    assert not os.path.exists(f"/proc/{int((tmp_path / 'pid').read_text())}/cwd")
    assert any("Lease 1 of root is ended" in line for line in host.daemon.stderr)


def test_a_fault_is_an_alert_and_is_notified_as_text(host, tmp_path):
    host.machine.has("temp=61 power=250000", "")
    (script := tmp_path / "notify").write_text(f'printf "%s|" "$@" >>{tmp_path}/told')
    host.serve(f'notify = ["sh", "{script}"]\n[users.nobdy]\nmax_gpus = 1')
    assert "user 'nobdy'" in host.daemon.stderr.readline()
    granted(host.hold())
    done = host.run("host", "status")
    assert done.returncode == 0 and "61 C  250 W" in done.stdout and "nobdy" in done.stderr
    rig.output_of(host.run("host", "drain", 0, "--reason", "$(x) \x1b'", "--deadline", "5m"))
    rig.wait_until(lambda: (tmp_path / "told").exists())
    host.machine.has("ecc=2", 'name="a\\b"')
    done = host.run("host", "status")
    assert done.returncode == 1 and "Alert: GPU 0 has a hardware fault" in done.stdout
    assert any("GPU 0 has a hardware fault" in line for line in host.daemon.stderr)
    rig.wait_until(lambda: "fault|root|GPU 0 has" in (tmp_path / "told").read_text())
    assert re.match(r"warning\|root\|Lease 1 .*\$\(x\) \\x1b'", (tmp_path / "told").read_text())
    families = text_string_to_metric_families(rig.output_of(host.run("host", "metrics")) + "\n")
    samples = {family.name: family.samples for family in families}
    faulty = [(each.labels["name"], each.value) for each in samples["outboard_gpu_faulty"]]
    assert faulty == [("Mock GPU", 1), ("a\\b", 0)] and samples["outboard_user_gpus"][0].value == 1
    granted(host.hold())
    host.machine.has("ecc=2", "lost=1")
    rig.wait_until(lambda: "fault|root|GPU 1 has" in (tmp_path / "told").read_text())


@pytest.mark.slow
def test_users_share_a_gpu_and_an_instance_and_take_turns(host):
    host.machine.has("total=40960 util=100", "mig=1")
    host.serve('warning = "1s"\nover_memory = "end"')
    ann, bob = (host.hold("--gpu-memory", "20G", user=user) for user in (ANN, BOB))
    (gpu, anns), (same, bobs) = granted(ann), granted(bob)
    assert gpu == same == uuid_of(0)
    assert granted(host.hold("--mig", "1G.10GB", user=BOB))[0] == uuid_of(1).replace("GPU", "MIG")
    assert "0 of the 1" in host.run("lease", "--mig", "1g.10gb", "true").stderr
    for user in (ANN, ANN, ANN, None):
        assert "in the queue" in host.hold("--wait", user=user).stderr.readline()
    seen = host.status()
    assert [each["user"] for each in seen["queue"]] == ["root", "5001", "5001", "5001"]
    assert (seen["gpus"][0]["lease"], len(seen["gpus"][0]["leases"])) == (None, 2)
    assert {each["label"] for each in seen["leases"]} == {"sh"}  # Root sees what they run.
    held = (f"proc pid={pid} mem={size}" for pid, size in ((anns, 21000), (bobs, 9), (2, 19000)))
    host.machine.has("\n".join(["total=40960 util=100", *held]), "mig=1")
    assert ann.wait(rig.PATIENCE) == 143 and "uses 20.5 GiB" in ann.stderr.read()
    assert bob.poll() is None
    users = {each["user"]: each for each in host.machine.json("host", "usage")[1]["users"]}
    assert users["5001"]["held_gpu_hours"] > 0 < users["root"]["waited_hours"]
    assert users["root"]["used_gpu_hours"] is None and "5002" in host.run("host", "usage").stdout


@pytest.mark.slow
def test_a_remote_sessions_share_is_enforced(host, tmp_path):
    host.machine.has("")
    host.serve("")
    source = "import torch\nfor n in 1, 9: torch.ones(n << 24).cuda().sum().item(); print(n)"
    with sshd.hosting(tmp_path) as far:
        far.on_login(f"export OUTBOARD_HOST_CONFIG={host.folder}/host.toml")
        flags = ("--device", "cpu", "--remote-python", sys.executable, "--gpu-memory", "300M")
        done = rig.run(far.run_command(*flags, "--", sys.executable, "-c", source))
    assert done.stdout == "1\n" and "out of memory" in done.stderr, done.stderr


@pytest.mark.slow
def test_the_dashboard_fits_a_small_terminal(host):
    host.machine.has(*['name="NVIDIA H100 80GB HBM3" util=100 temp=70 power=650000'] * 7, "lost=1")
    host.serve("")
    granted(host.hold("--gpus", 7, user=ANN))
    waiters = [host.hold("--wait") for _ in range(3)]
    assert all(each.stderr.readline() for each in waiters)
    lines = host.machine.run("dashboard", "--once", COLUMNS=80).stdout.splitlines()
    assert len(lines) == 14 and max(map(len, lines)) <= 80
    assert re.match(r"0 H100 80GB +leased +100% \S +0/16 +70 C +650 W 5001: command sh", lines[1])
    assert lines[8].startswith("7") and lines[9].startswith("Alert") and "Queue: 3" in lines[10]


@pytest.mark.slow
def test_this_release_and_the_last_work_together_or_say_which_to_upgrade(host, tmp_path):
    network.needs("git")
    archive = tmp_path / "old.tar"
    if rig.run(["git", "-C", rig.ROOT, "archive", "-o", archive, RELEASE, "src"]).returncode:
        pytest.skip("needs the project's history")
    with tarfile.open(archive) as old:
        old.extractall(tmp_path, filter="data")
    host.machine.has("", "")
    host.machine.variables["PYTHONPATH"] = tmp_path / "src"
    host.serve("")
    first = host.hold()
    granted(first)
    host.machine.variables["PYTHONPATH"] = os.environ.get("PYTHONPATH")
    assert host.run("lease", "true").returncode == 0 and len(host.status()["leases"]) == 1
    for words in (["lease", "--gpu-memory", "1G", "true"], ["host", "usage"]):
        assert "upgrade outboard there" in host.run(*words).stderr
    host.daemon.terminate()
    host.daemon.wait()
    host.serve()
    (user,) = host.machine.json("host", "usage")[1]["users"]
    assert user["leases"] == 2 and user["held_gpu_hours"] > 0 and first.poll() is None
    granted(host.hold("--gpu-memory", "1G"))
    done = host.machine.run("host", "status", "--json", PYTHONPATH=tmp_path / "src")
    assert [gpu["state"] for gpu in json.loads(done.stdout)["gpus"]] == ["leased", "shared"]


def test_a_misspelt_word_takes_no_lease(host):
    host.machine.has("")
    assert host.run("lease", "ls").stdout == "There are no leases.\n"
    assert "Did you mean `lease release`" in host.run("lease", "relase", 1).stderr
    assert not (host.machine.folder / "outboard").exists()


def test_every_commands_help_is_plain_and_has_an_example():
    def walk(path, command):
        yield path, command
        for name, child in getattr(command, "commands", {}).items():
            yield from walk(f"{path} {name}", child)

    every = [pair for name in main.COMMANDS for pair in walk(name, main.load_command(name))]
    every += list(walk("lease", main.load_command("lease", ["list"])))
    for path, command in every:
        context = command.context_class(command, info_name=path, **command.context_settings)
        text = command.get_help(context)
        assert f"outboard {EXAMPLES[path]}" in text and "-h, --help" in text
        assert not re.search(r"<[\w=]|{[A-Z]", text), text


def test_the_unit_wakes_the_driver(host):
    assert "ExecStartPre=-+nvidia-smi -L" in host.run("host", "unit").stdout
