"""A program on the host behaves as if it were local."""

import json
import os
import pty
import select
import shlex
import signal
import sys
import termios

import pytest
import torch

import rig
import sshd
from mock_gpus import uuid_of

pytestmark = pytest.mark.slow


def test_it_runs_once_as_typed_with_its_input_output_and_exit_code(laptop):
    laptop.write(
        "sub dir/it's.py",
        """
        import json, os, sys
        names = ("OF_THE_HOST", "SECRET", "GIVEN", "SET")
        facts = [sys.argv, os.getcwd().split("/")[-2:], list(map(os.environ.get, names))]
        print(json.dumps([*facts, len(sys.stdin.read()), sys.stdout.isatty()]))
        print("to stderr", file=sys.stderr)
        sys.exit(7)
        """,
    )
    laptop.git("init")
    odd = ["a b", '"$HOME"', "--detach", "`id`;", "", "é\n"]
    logins, given = laptop.host.logins(), "a 'token'\n$(id)"
    options = ("--env", "GIVEN", "--env", "SET=a=b", "it's.py", *odd)
    done = laptop.run(*options, cwd="sub dir", input="x" * 3_000_000, SECRET="s", GIVEN=given)
    folder, variables = [laptop.root.name, "sub dir"], ["yes", None, given, "a=b"]
    assert json.loads(done.stdout) == [["it's.py", *odd], folder, variables, 3_000_000, False]
    assert done.returncode == 7 and done.stderr.startswith("to stderr\n")
    assert laptop.host.logins() == logins + 1
    kept = [*laptop.on_host("runs/*/*.json"), *laptop.variables["XDG_DATA_HOME"].rglob("*.json")]
    assert kept and not any("token" in file.read_text() for file in kept)


def test_a_failure_ends_with_a_verdict(laptop):
    log = (rig.ROOT / "tests/data/logs/cuda-oom.log").read_text()
    done = laptop.python("import sys; sys.exit(sys.stdin.read())", input=log)
    assert done.returncode == 1 and "exit code 1.\ncuda-oom" in done.stderr
    killed = laptop.python("import os; os.kill(os.getpid(), 9)")
    assert killed.returncode == 137 and "signal 9" in killed.stderr
    missing = laptop.run("--detach", "--", "no-such-command")
    assert (missing.returncode, missing.stdout) == (127, "") and "Cannot run" in missing.stderr


def test_signals_reach_it_once_and_a_closed_pipe_ends_it(laptop):
    source = """if 1:
        import signal, time
        seen = []
        signal.signal(signal.SIGINT, lambda *_: seen.append(1))
        signal.signal(signal.SIGTERM, lambda *_: exit(40 + len(seen)))
        print("ready")
        while not seen:
            time.sleep(0.01)
        print("interrupted")
        time.sleep(100)
    """
    process = laptop.spawn(laptop.command("--", "python", "-c", source))
    assert process.stdout.readline() == "ready\n"
    os.killpg(process.pid, signal.SIGINT)
    assert process.stdout.readline() == "interrupted\n"
    process.terminate()
    assert process.wait(rig.PATIENCE) == 41 and "failed" not in process.stderr.read()
    process = laptop.spawn(laptop.command("--", "yes"))
    assert process.stdout.readline() == "y\n"
    process.stdout.close()
    assert process.wait(rig.PATIENCE) == 141


def test_at_a_terminal_it_has_one(laptop):
    source = """if 1:
        import getpass, os, signal, time
        print([os.isatty(n) for n in range(3)], tuple(os.get_terminal_size()))
        print("got", input("name? "), len(getpass.getpass("secret? ")))
        signal.signal(signal.SIGWINCH, lambda *_: print(tuple(os.get_terminal_size())))
        try:
            print("waiting")
            time.sleep(100)
        except KeyboardInterrupt:
            exit(5)
    """
    near, far = pty.openpty()
    termios.tcsetwinsize(far, (33, 111))
    usual, screen = termios.tcgetattr(far), bytearray()

    def expect(text):
        while text not in screen:
            assert select.select([near], [], [], rig.PATIENCE)[0], screen
            screen.extend(os.read(near, 4096))

    command = ["setsid", "--ctty", *laptop.command("--", "python", "-c", source)]
    process = laptop.spawn(command, stdin=far, stdout=far, stderr=far, start_new_session=False)
    expect(b"[True, True, True] (111, 33)\r\nname? ")
    os.write(near, b"annx\x7f\r")
    expect(b"secret? ")
    os.write(near, b"hunter2\r")
    expect(b"got ann 7\r\nwaiting")
    termios.tcsetwinsize(near, (40, 90))
    expect(b"(90, 40)")
    os.write(near, b"\x03")
    assert process.wait(rig.PATIENCE) == 5
    assert screen.count(b"annx") == 1 and b"hunter2" not in screen
    assert termios.tcgetattr(far) == usual


def test_a_detached_run_is_listed_followed_attached_and_removed(laptop, tmp_path):
    gate = tmp_path / "gate"
    laptop.write(
        "train.py",
        """
        import os, sys, time
        print("first", repr(sys.stdin.read()))
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.02)
        print("last")
        open("model.pt", "w").write("weights")
        sys.exit(3)
        """,
    )
    name = laptop.detach("train.py", gate)
    assert [(run["name"], run["state"]) for run in laptop.listed()] == [(name, "running")]
    follower = laptop.spawn([*rig.OUTBOARD, "runs", "logs", "-f", name])
    assert follower.stdout.readline() == "first ''\n"
    refused = laptop.runs("remove", name)
    assert refused.returncode == 1 and "has not ended" in refused.stderr
    assert laptop.runs("logs", f" {name.upper()} ").stdout == "first ''\n"
    gate.touch()
    assert follower.communicate(timeout=rig.PATIENCE)[0] == "last\n"
    assert "ended, exit code 3" in laptop.runs("list").stdout
    refused = laptop.host.deploy("--remove")
    assert refused.returncode == 1 and f"{name} has 1 file(s) that were never" in refused.stderr
    attached = laptop.runs("attach", name)
    assert (attached.returncode, attached.stdout) == (3, "first ''\nlast\n")
    assert laptop.read("model.pt") == "weights"
    rig.output_of(laptop.runs("remove", name))
    assert laptop.listed() == [] and not laptop.on_host(f"runs/{name}")
    assert "There is no run" in laptop.runs("logs", "../../x").stderr


def test_stopping_lets_it_save_and_ends_all_that_it_started(laptop):
    source = "trap 'echo saved >last; exit 9' TERM; setsid sleep 1000 & echo $!; wait"
    name = laptop.detach("--", "sh", "-c", source)
    rig.wait_until(lambda: laptop.on_host(f"runs/{name}/output")[0].stat().st_size)
    orphan = int(laptop.runs("logs", name).stdout)
    assert "has been stopped" in rig.output_of(laptop.runs("stop", name))
    assert not os.path.exists(f"/proc/{orphan}")
    attached = laptop.runs("attach", name)
    assert attached.returncode == 9 and "failed" not in attached.stderr
    assert laptop.read("last") == "saved\n"


def test_a_program_that_imports_rgpu_gets_a_server_there(laptop):
    closed = os.environ["RGPU_OPSERVER"]
    laptop.host.on_login(f"export XDG_CACHE_HOME={rig.cache_home()} RGPU_OPSERVER={closed}")
    laptop.write(
        "main.py",
        """
        import sys, torch, rgpu
        rgpu.connect("127.0.0.1", ssh_port=int(sys.argv[1]))
        print(torch.ones(3, device="rgpu").sum().item(), "/deploy/code/" in rgpu.__file__)
        """,
    )
    assert rig.output_of(laptop.run("main.py", closed.rpartition(":")[2])) == "3.0 True"
    site = laptop.run("--", "outboard", "job", "new", "--site", "derecho", "--account=P", "main.py")
    assert "#PBS -A P" in rig.output_of(site)


def test_torchrun_trains_there_and_its_checkpoint_comes_back(laptop):
    laptop.write(
        "train.py",
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        torch.save(total, f"out/{dist.get_rank()}.pt")
        dist.destroy_process_group()
        """,
    )
    laptop.write(".gitignore", "out/")
    (laptop.root / "out").mkdir()
    place = ("--master-addr=127.0.0.1", f"--master-port={sshd.free_port()}")
    rig.output_of(laptop.run("--", "torchrun", "--nproc-per-node=2", *place, "train.py"))
    assert [torch.load(laptop.root / f"out/{rank}.pt").item() for rank in (0, 1)] == [3, 3]


def test_it_gets_its_gpus_by_a_lease_or_by_their_room(alone, machine):
    machine.has("used=9000", "", "")
    exports = " ".join(
        shlex.quote(f"{name}={value}") for name, value in machine.variables.items() if value
    )
    alone.host.on_login(f"export {exports}")
    how, show = ("--remote-python", sys.executable), "echo ${CUDA_VISIBLE_DEVICES-all}"
    assert rig.output_of(alone.run("--", "sh", "-c", show, how=how)) == "all"
    two = alone.run("--gpus", 2, "--shim", "--", "sh", "-c", show, how=how)
    assert rig.output_of(two) == f"{uuid_of(1)},{uuid_of(2)}"
    rig.output_of(machine.run("lease", "--", "true"))
    holder = alone.spawn(alone.command("--gpus", 2, "--", "sh", "-c", f"{show}; read _", how=how))
    assert holder.stdout.readline() == f"{uuid_of(1)},{uuid_of(2)}\n"
    refused = alone.run("--detach", "--", "true", how=how)
    assert refused.returncode == 1 and "No GPUs available" in refused.stderr
    name = rig.output_of(alone.run("--detach", "--wait", "--", "sh", "-c", show, how=how))
    assert alone.listed()[-1]["state"] == "queued"
    holder.communicate("\n")
    assert rig.output_of(alone.runs("attach", name)) in (uuid_of(1), uuid_of(2))
    assert machine.json("host", "status")[1]["leases"] == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--local", "--on-host"), "--on-host goes with --host"),
        (("--host", "127.0.0.1", "--ssh-port", sshd.free_port(), "--detach"), "go with --on-host"),
        (
            (
                "--host",
                "127.0.0.1",
                "--ssh-port",
                sshd.free_port(),
                "--on-host",
                "--env",
                "NOT_SET_HERE",
            ),
            "NOT_SET_HERE",
        ),
    ],
    ids=["no host", "no --on-host", "no variable"],
)
def test_wrong_options_are_named(options, words):
    done = rig.run([*rig.OUTBOARD, "run", *options, "--", "true"])
    assert done.returncode == 2 and words in done.stderr
