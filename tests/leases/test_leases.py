import grp
import json
import os
import pty
import signal
import socket
import sys
import time

import psutil
import pytest

import released
import rig
import sshd
from mock_gpus import uuid_of

ANN, BOB = 5001, 5002
RACE = """
import os, sys, time
from outboard.leases import client, protocol
def race(_):
    with client.leasing(1 + os.getpid() % 2, lambda line: None, wait=True) as lease:
        client.ask(protocol.Bind(lease.id, os.getpid()))
        for gpu in lease.gpus:
            os.mkdir(f"{sys.argv[1]}/{gpu}")  # It fails if another has this GPU.
        os.read(0, 1)  # The test lets one go with each byte, and all with the end.
        for gpu in lease.gpus:
            os.rmdir(f"{sys.argv[1]}/{gpu}")
        os.write(1, b".")
        os._exit(0)
client.RETRY_SECONDS = client.PATIENCE_SECONDS = 120
racers = [os.fork() or race(n) for n in range(50)]
print([os.waitpid(pid, 0)[1] for pid in racers].count(0))
"""


def test_one_user_needs_no_setup_and_is_told_why_each_gpu_is_not_free(host):
    host.machine.has("ecc=1", "\nproc pid=1", "used=9000", "", "", "")
    rig.output_of(host.run("host", "drain", 3, "--reason", "new [b]fan\x1b"))
    first = host.hold("--gpus", 2)
    gpus, pid = first.stdout.readline().split()
    assert gpus == f"{uuid_of(4)},{uuid_of(5)}"
    done = host.run("lease", "--", "true")
    for words in (
        "No GPUs available for allocation",
        "0: hardware fault",
        "by process 1 of",
        "8.8 GiB of it",
        "maintenance: new [b]fan\\x1b",
        "4: held by",
    ):
        assert done.returncode == 1 and words in done.stderr
    board = host.run("dashboard", "--once").stdout
    assert all(
        words in board
        for words in ("faulty", "foreign", "new [b]fan\\x1b", "command sh", "Queue: empty")
    ), board
    first.kill()  # The lease follows the command, not its wrapper.
    assert [lease["gpus"] for lease in host.status()["leases"]] == [gpus.split(",")]
    psutil.Process(int(pid)).kill()
    assert host.run("lease", "--gpus", 2, "--", "sh", "-c", "exit 3").returncode == 3
    done = host.run("lease", "--for", "2s", "--", "sleep", 100)
    assert (
        done.returncode == 143
        and "Warning for lease" in done.stderr
        and "its time is up" in done.stderr
    )


@pytest.mark.slow
def test_fifty_processes_race_for_four_gpus_while_the_daemon_is_killed(host, tmp_path):
    host.machine.has("", "", "", "")
    host.serve("")
    with psutil.Popen(
        [sys.executable, "-c", RACE, tmp_path],
        env=rig.environment(**host.machine.variables),
        stdin=-1,
        stdout=-1,
        bufsize=0,
    ) as race:
        rig.wait_until(lambda: len(host.status()["queue"]) > 20)
        race.stdin.write(b"x" * 10)
        assert [race.stdout.read(1) for _ in range(5)] == [b"."] * 5
        host.daemon.kill()
        host.daemon.wait()
        host.serve()
        assert race.communicate(timeout=rig.PATIENCE)[0] == b"." * 45 + b"50\n"
    assert host.status()["leases"] == []


@pytest.mark.slow
def test_two_users_share_through_the_daemon(host):
    host.machine.has("", "")
    host.serve(f"[users.{BOB}]\nmax_gpus = 1")
    ann = host.hold(user=ANN)
    pid = int(ann.stdout.readline().split()[1])
    both = host.hold("--gpus", 2, "--wait", user=ANN)
    assert "place 1 in the queue" in both.stderr.readline()
    assert "is ahead in the queue" in host.run("lease", "--", "true", user=BOB).stderr
    assert (
        "your quota is 1" in host.run("lease", "--gpus", 2, "--wait", "--", "true", user=BOB).stderr
    )
    for arguments, words in [
        (("lease", "release", 1), "is 5001's"),
        (("host", "drain"), "Only an administrator"),
    ]:
        done = host.run(*arguments, user=BOB)
        assert done.returncode == 1 and words in done.stderr
    host.machine.has(f"\nproc pid={os.getpid()}", f"\nproc pid={pid}")
    seen = json.loads(host.run("host", "status", "--json", user=BOB).stdout)
    assert seen["leases"][0]["label"] == "" and seen["gpus"][1]["holders"][0]["command"] is None
    assert "belongs to lease 1" in seen["alerts"][0] and "outside its lease 1" in seen["alerts"][1]
    host.machine.has("", "")
    host.daemon.kill()
    assert "does not answer" in host.run("lease", "--", "true").stderr
    host.serve()
    assert rig.output_of(host.run("lease", "release", 1, user=ANN)) and ann.wait() == 143
    assert both.stdout.readline().startswith(f"{uuid_of(0)},{uuid_of(1)}")
    both.communicate("\n")
    assert both.returncode == 7


def test_the_daemon_refuses_bad_requests_and_goes_on(host):
    host.machine.has("")
    host.serve("")
    for data, words in [
        (b" " * 16_385, "16384 bytes"),
        (b'{"version": 2, "request": 0}', "version 1. Upgrade its outboard"),
        (
            b'{"version": 1, "request": {"type": "Release", "lease": 1, "uid": 0}}',
            "unknown field `uid`",
        ),
        (b"\xff", "malformed"),
    ]:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(host.folder / "s"))
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            assert words in connection.recv(4096).decode()
    assert (
        "Another daemon" in host.run("host", "serve").stderr
        and host.run("lease", "true").returncode == 0
    )
    assert f'ExecStart="{sys.executable}"' in host.run("host", "unit").stdout


@pytest.mark.parametrize(
    ("line", "words"), [("idle_limit = 30", "90m, 4h"), ("max_gpu = 1", "unknown field")]
)
def test_a_mistake_in_the_policy_is_named(host, line, words):
    (host.folder / "bad.toml").write_text(f"version = 1\n{line}")
    assert words in host.run("host", "serve", "--config", host.folder / "bad.toml").stderr


@pytest.mark.parametrize(
    ("program", "label"),
    [(["sh", "-c", "KEY=sesame true train.py"], "sh"), (["KEY=sesame python train.py --fast"], "")],
)
def test_a_label_is_a_programs_name_in_a_private_file(host, program, label):
    host.machine.has("")
    (host.machine.folder / "outboard").mkdir(mode=0o755)
    host.run("lease", "--", *program)
    (database,) = host.machine.folder.glob("outboard/*.db")
    stored = database.read_bytes()
    assert b"sesame" not in stored and b'"label":"%b"' % label.encode() in stored
    assert (database.stat().st_mode | database.parent.stat().st_mode) & 0o077 == 0


@pytest.mark.slow
def test_a_laptops_job_queues_with_local_ones(host, tmp_path_factory):
    host.machine.has("")
    host.serve("")
    local = host.hold()
    local.stdout.readline()
    source = "import torch; print(torch.ones(2).cuda().sum().item(), flush=True); input()"

    def sessions():
        servers = json.loads(far.deploy("--status", "--json").stdout)["servers"]
        return [server["sessions"] for server in servers]

    with sshd.hosting(tmp_path_factory.mktemp("ssh")) as far:
        far.on_login(f"export OUTBOARD_HOST_CONFIG={host.folder}/host.toml")
        flags = ("--device", "cpu", "--remote-python", sys.executable)
        refused = rig.run(far.run_command(*flags, "--", "true"))
        assert refused.returncode == 1 and "No GPUs available for allocation" in refused.stderr
        assert not list(far.home.rglob("choices/*.json"))  # Options that failed are not kept.
        command = far.run_command(*flags, "--wait", "--", sys.executable, "-c", source)
        with psutil.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True) as laptop:
            assert "place 1 in the queue" in laptop.stderr.readline()
            local.communicate("\n")
            assert laptop.stdout.readline() == "2.0\n"
            assert [lease["kind"] for lease in host.machine.json("dashboard")[1]["leases"]] == [
                "remote"
            ]
            assert sessions() == [1]
            rig.output_of(far.deploy("--force", "--cache-gb", 1))
            assert len(host.status()["leases"]) == 1
            laptop.communicate("\n")
        assert laptop.returncode == 0 and host.status()["leases"] == []
        command = far.run_command("--", "sh", "-c", "echo; read _")
        with psutil.Popen(command, stdin=-1, stdout=-1, text=True) as laptop:
            laptop.stdout.readline()
            assert sessions() == [0, 0]  # The deployed server's, and the leased one's.
            laptop.communicate("\n")


@pytest.mark.slow
def test_an_idle_notebook_is_parked_for_a_waiter_and_then_waits_its_turn(host, tmp_path):
    host.machine.has("util=0")
    host.serve('idle_limit = "1s"\nwarning = "1s"')
    with sshd.hosting(tmp_path) as far:
        far.on_login(f"export OUTBOARD_HOST_CONFIG={host.folder}/host.toml")
        command = far.run_command("--device", "cpu", "--remote-python", sys.executable, "--")
        with sshd.Notebook(command, tmp_path, RGPU_RECONNECT_SECONDS=1) as notebook:
            expected = notebook.rehearse()
            waiter = host.hold("--wait")
            assert waiter.stdout.readline()
            host.machine.has("util=90")
            status = far.status()
            assert len(status["parked"]) == 1 and status["servers"] == []
            assert [lease["kind"] for lease in host.status()["leases"]] == ["command"]
            notebook.type("train(5)")
            rig.wait_until(lambda: "place 1 in the queue" in notebook.errors())
            time.sleep(3)  # Longer than a call may wait for a link.
            host.machine.has("util=0")
            waiter.communicate("\n")
            assert notebook.read() == expected and not far.status()["parked"]

            (session,) = far.status()["servers"][0]["clients"]
            psutil.Process(session["id"]).terminate()  # It parks, as after its grace.
            rig.wait_until(lambda: not host.status()["leases"])
            assert len(far.status()["parked"]) == 1 and notebook.ask("train(1)").startswith("[")


def test_json_has_the_released_keys(host):
    host.machine.has("")
    host.hold().stdout.readline()
    assert "in the queue" in host.hold("--wait").stderr.readline()
    listed = released.json_of("lease list", host.run("lease", "list", "--json").stdout)
    status = released.json_of("host status", host.run("host", "status", "--json").stdout)
    board = released.json_of("dashboard", host.run("dashboard", "--json").stdout)
    assert [len(each["queue"]) for each in (listed, status, board)] == [1, 1, 1]


@pytest.mark.slow
def test_looking_at_a_host_does_not_turn_leases_on(host):
    host.machine.has("")
    looks = ("dashboard --once", "host status", "host resume", "lease list", "workspace list")
    for command in looks:
        rig.output_of(host.run(*command.split()))
    for command in ("release", "renew"):
        assert "There is no lease 1" in host.run("lease", command, 1).stderr
    assert not (host.machine.folder / "outboard").exists()
    rig.output_of(host.run("lease", "--", "true"))
    assert list(host.machine.folder.glob("outboard/leases-*.db"))


def test_a_client_reads_only_the_socket_of_a_policy_that_has_newer_keys(host):
    host.machine.has("")
    host.serve("")
    with (host.folder / "host.toml").open("a") as policy:
        policy.write("a_later_key = 1")
    assert [gpu["state"] for gpu in host.status()["gpus"]] == ["free"]


def test_a_groups_quota_holds_and_a_reload_changes_it_unless_the_file_is_wrong(host):
    def reload(text, answer):
        (host.folder / "host.toml").write_text(text)
        host.daemon.send_signal(signal.SIGHUP)
        assert any(answer in line for line in host.daemon.stderr)

    host.machine.has("", "", "")
    host.serve(f"max_gpus = 3\n[groups.{grp.getgrgid(os.getgid()).gr_name}]\nmax_gpus = 1")
    settings = (host.folder / "host.toml").read_text()
    assert "your quota is 1" in host.run("lease", "--gpus", 2, "--", "true").stderr
    reload(f"{settings}\nmax_gpu = 2", "The earlier settings stay")
    reload(settings.replace("max_gpus = 1", "max_gpus = 2"), "again")
    assert "your quota is 2" in host.run("lease", "--gpus", 3, "--", "true").stderr


def test_the_live_dashboard_follows_the_gpus_until_ctrl_c(host):
    def wait_for(words):
        while words.encode() not in shown:
            shown.extend(os.read(screen, 4096))

    host.machine.has("util=0")
    (screen, terminal), shown = pty.openpty(), bytearray()
    variables = rig.environment(**host.machine.variables, TERM="xterm", COLUMNS=120, PYTHONUTF8=1)
    with psutil.Popen([*rig.OUTBOARD, "dashboard"], env=variables, stdout=terminal) as board:
        os.close(terminal)
        wait_for("0% ▁")
        host.machine.has("util=100")
        wait_for("▁█")
        board.send_signal(signal.SIGINT)
        wait_for("\x1b[?25h")  # The cursor is shown again.
    os.close(screen)
    assert board.returncode == 0
