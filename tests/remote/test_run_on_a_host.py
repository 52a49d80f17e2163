import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

import rig
import sshd

pytestmark = pytest.mark.slow

SUM = "import torch; print(torch.ones(2).cuda().sum().item())"
TRAIN = """
    import sys, torch
    torch.manual_seed(0)
    weight = torch.zeros(3, device="cuda")
    for step in range(40):
        weight += torch.arange(3.0).cuda()
        if step == 20:
            print(weight.sum().item(), flush=True)
            sys.stdin.readline()
    print(weight.tolist())
"""


def start(host, source):
    command = host.run_command("--", sys.executable, "-c", textwrap.dedent(source))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = psutil.Popen(
        command, env=rig.environment(RGPU_TOKEN=None), text=True, start_new_session=True, **pipes
    )
    assert process.stdout.readline(), process.stderr.read()
    return process


def tunnels(process):
    return [child for child in process.children() if child.name() == "ssh"]


def status(host):
    return json.loads(host.deploy("--status", "--json").stdout)["servers"]


def test_a_run_logs_in_once_and_passes_on_arguments_and_the_exit_code(deployed):
    logins, odd = deployed.logins(), ["a b", "it's", '"$HOME"', "--host", "`id`;"]
    done = deployed.run("import sys, json; print(json.dumps(sys.argv[1:])); sys.exit(7)", *odd)
    assert (done.returncode, json.loads(done.stdout), deployed.logins()) == (7, odd, logins + 1)
    assert done.stderr.count("\n") == 1 and "CPU test mode" in done.stderr


def test_training_carries_on_when_the_tunnel_is_killed_and_no_command_line_has_the_token(deployed):
    process = start(deployed, TRAIN)
    (tunnel,), (server,) = tunnels(process), status(deployed)
    token = next(c for c in process.children() if c != tunnel).environ()["RGPU_TOKEN"]
    ours = [process, *process.children(), psutil.Process(server["pid"])]
    assert len(token) == 64 and not any(token in " ".join(each.cmdline()) for each in ours)
    tunnel.kill()
    output, errors = process.communicate("\n", timeout=rig.PATIENCE)
    assert (process.returncode, output) == (0, "[0.0, 40.0, 80.0]\n"), errors
    assert "is open again" in errors and token not in (deployed.home / "opserver.log").read_text()


def test_no_other_user_can_reach_either_end_of_the_tunnel_or_what_is_kept(deployed):
    process, (server,) = start(deployed, TRAIN), status(deployed)
    (tunnel,) = tunnels(process)
    address = next(c for c in process.children() if c != tunnel).environ()["RGPU_OPSERVER"]
    sockets = [Path(address.removeprefix("unix:"))]
    sockets += [Path(deployed.deploy("--status").stdout.split()[1].removeprefix("unix:"))]
    assert all(path.is_socket() and path.parent.stat().st_mode & 0o077 == 0 for path in sockets)
    owners = (tunnel, psutil.Process(server["pid"]))
    assert server["port"] is None
    assert not any(c.status == "LISTEN" for each in owners for c in each.net_connections("tcp"))
    assert not any(path.stat().st_mode & 0o077 for path in deployed.home.iterdir())
    process.communicate("\n", timeout=rig.PATIENCE)
    assert not sockets[0].parent.exists()


def test_a_host_key_that_changes_under_a_run_ends_its_tunnel(host):
    host.options.append("StrictHostKeyChecking=no")
    rig.output_of(host.deploy("--device", "cpu", "--remote-python", sys.executable))
    process, known = start(host, "print(1, flush=True); input()"), host.folder / "known_hosts"
    kept = known.read_text()
    known.write_text(f"{kept.split()[0]} {(host.folder / 'stranger.pub').read_text()}")
    tunnels(process)[0].kill()
    assert "host key" in next(line for line in process.stderr if "The tunnel" in line)
    process.communicate("\n")
    known.write_text(kept)


def test_ctrl_c_leaves_the_tunnel_to_the_program_and_a_kill_leaves_no_ssh(deployed):
    source = """
        import time, torch
        x = torch.ones(1).cuda()
        try:
            print("ready", flush=True)
            time.sleep(100)
        except KeyboardInterrupt:
            print(x.item())
    """
    process, other = start(deployed, source), start(deployed, "print(1, flush=True); input()")
    os.killpg(process.pid, signal.SIGINT)
    output, errors = process.communicate(timeout=rig.PATIENCE)
    assert output == "1.0\n" and "again" not in errors
    (tunnel,) = tunnels(other)
    address = next(c for c in other.children() if c != tunnel).environ()["RGPU_OPSERVER"]
    other.kill()
    rig.wait_until(lambda: rig.is_gone(tunnel))
    rig.wait_until(lambda: not Path(address.removeprefix("unix:")).parent.exists())
    other.communicate("\n")


def test_an_open_program_connects_and_its_second_run_does_not_send_its_model(deployed):
    source = f"""
        import torch, rgpu
        torch.manual_seed(0)
        for _ in range(2):
            rgpu.connect("127.0.0.1", ssh_port={deployed.port}, ssh_options={deployed.options!r},
                         identity={str(deployed.folder / "id")!r})
        layers = [torch.nn.Linear(300, 300) for _ in range(9)]
        model, x = torch.nn.Sequential(*layers), torch.ones(300)
        expected = model(x)
        assert torch.allclose(model.to("rgpu")(x.to("rgpu")).cpu(), expected)
        print(rgpu.stats()["bytes_out"] / (9 * 300 * 301 * 4))
    """
    logins = deployed.logins()
    first, second = (float(rig.output_of(rig.python(source, RGPU_TOKEN=None))) for _ in range(2))
    assert first > 1 and second < 0.01 and deployed.logins() == logins + 2


def test_a_server_that_dies_under_a_run_is_started_again(deployed):
    source = """
        import torch, rgpu
        x = torch.ones(1, device="rgpu")
        print(x.item(), flush=True)
        input()
        try:
            x.item()
        except rgpu.SessionLost:
            rgpu.reset()
            print(torch.ones(2, device="rgpu").sum().item())
    """
    process = start(deployed, source)
    server = psutil.Process(status(deployed)[0]["pid"])
    for each in (*server.children(), server):
        each.kill()
    rig.wait_until(lambda: "open again" in process.stderr.readline())
    output, errors = process.communicate("\n", timeout=rig.PATIENCE)
    assert output == "2.0\n", errors


def test_an_upgrade_leaves_a_running_session_alone_until_it_has_ended(deployed):
    process, (old,) = start(deployed, TRAIN), status(deployed)
    clash = deployed.deploy("--remote-port", 0)
    assert clash.stdout == "DEAD\n" and "in use, with 1 session(s)" in clash.stderr
    beside = deployed.deploy("--cache-gb", "1")
    assert "left running" in beside.stderr and len(status(deployed)) == 2
    assert process.communicate("\n", timeout=rig.PATIENCE)[0] == "[0.0, 40.0, 80.0]\n"
    rig.output_of(deployed.deploy("--force"))
    assert [server["pid"] == old["pid"] for server in status(deployed)] == [False]


def test_a_server_whose_socket_was_cleaned_away_is_replaced(deployed):
    os.unlink(deployed.deploy().stdout.split()[1].removeprefix("unix:"))
    assert rig.output_of(deployed.run(SUM)) == "2.0" and len(status(deployed)) == 1


def test_doctor_tests_a_host_and_deploys_nothing(deployed, host):
    def checks(where):
        done = rig.run([*rig.OUTBOARD, "doctor", "--json", "--host", "127.0.0.1", *where.flags()])
        return {check["name"]: check["status"] for check in json.loads(done.stdout)["checks"]}

    found = checks(deployed)
    assert {found[name] for name in ("ssh", "server", "tunnel", "token", "versions")} == {"passed"}
    found = checks(host)
    assert (found["ssh"], found["server"], found["token"]) == ("passed", "failed", "skipped")
    assert not list(host.home.iterdir())


def test_doctor_uses_the_python_that_it_is_given(host):
    flags = ["--host", "127.0.0.1", *host.flags(), "--remote-python", "/no/such/python"]
    assert "/no/such/python does not run" in rig.run([*rig.OUTBOARD, "doctor", *flags]).stdout


def test_an_alias_with_a_jump_host_works(deployed, host, tmp_path):
    def entry(name, where):
        return (
            f"Host {name}\nHostName 127.0.0.1\nPort {where.port}\nIdentityFile {where.folder}/id\n"
            f"UserKnownHostsFile {where.folder}/known_hosts\nIdentityAgent none\nBatchMode yes\n"
        )

    (tmp_path / "config").write_text(f"{entry('gate', host)}{entry('box', deployed)}ProxyJump gate")
    # ssh looks for its configuration in the account's home folder, whatever HOME says.
    (tmp_path / "ssh").write_text(
        f'#!/bin/sh\nexec {shutil.which("ssh")} -F {tmp_path}/config "$@"'
    )
    (tmp_path / "ssh").chmod(0o755)
    command = [*rig.OUTBOARD, "run", "--host", "box", "--", sys.executable, "-c", SUM]
    done = rig.run(command, PATH=f"{tmp_path}:{os.environ['PATH']}", RGPU_TOKEN=None)
    assert rig.output_of(done) == "2.0" and host.logins() == 1


def test_a_password_is_asked_once_for_deploying_and_running(tmp_path):
    with sshd.hosting_with_password(tmp_path) as (host, password):
        asker = tmp_path / "ask"
        asker.write_text(f'#!/bin/sh\necho "$1" >> {tmp_path}/asked; echo {password}')
        asker.chmod(0o755)
        how = ("--device", "cpu", "--remote-python", sys.executable)
        done = rig.run(
            host.run_command(*how, "--", sys.executable, "-c", SUM, key="stranger"),
            SSH_ASKPASS=asker,
            SSH_ASKPASS_REQUIRE="force",
            RGPU_TOKEN=None,
        )
    assert rig.output_of(done) == "2.0" and "Starting the server" in done.stderr
    assert (tmp_path / "asked").read_text().count("password") == 1


def test_sessions_are_shown_and_ended_one_at_a_time(deployed, tmp_path):
    (script := tmp_path / "my train.py").write_text(textwrap.dedent(TRAIN))
    other = start(deployed, TRAIN)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command, variables = deployed.run_command(script, "a-secret"), rig.environment(RGPU_TOKEN=None)
    named = psutil.Popen(command, env=variables, text=True, **pipes)
    assert named.stdout.readline()
    (client,) = (c for c in status(deployed)[0]["clients"] if c["program"] == "my train.py")
    assert client["origin"].endswith(f"@{os.uname().nodename}") and client["ram_bytes"] > 1 << 20
    assert (
        0 <= client["age_seconds"] <= max(c["age_seconds"] for c in status(deployed)[0]["clients"])
    )
    assert f"session {client['id']}: my train.py from" in deployed.deploy("--status").stdout
    assert "in use" in deployed.deploy("--restart").stderr
    assert "There is no session" in deployed.deploy("--end-session", os.getpid()).stderr
    rig.output_of(deployed.deploy("--end-session", client["id"]))
    assert "was told to stop" in named.communicate("\n", timeout=rig.PATIENCE)[1]
    assert other.communicate("\n", timeout=rig.PATIENCE)[0] == "[0.0, 40.0, 80.0]\n"
    (before,) = status(deployed)
    rig.output_of(deployed.deploy("--restart"))
    assert [server["pid"] == before["pid"] for server in status(deployed)] == [False]


def test_imported_files_travel_with_what_they_import(deployed, tmp_path):
    (tmp_path / "factors.py").write_text("FACTOR = 3")
    (tmp_path / "my_ops.py").write_text(
        textwrap.dedent("""
        import torch
        from factors import FACTOR
        @torch.library.custom_op("mine::scale", mutates_args=())
        def scale(x: torch.Tensor) -> torch.Tensor:
            return x * FACTOR
        scale.register_fake(torch.empty_like)
        """)
    )
    source = "import torch, my_ops; print(my_ops.scale(torch.ones(1).cuda()).item())"
    command = deployed.run_command("--import", "my_ops.py", "--", sys.executable, "-c", source)
    assert rig.output_of(rig.run(command, cwd=tmp_path, RGPU_TOKEN=None)) == "3.0"
