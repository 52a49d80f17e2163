import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

import rig

RUN = [*rig.OUTBOARD, "run"]
COUNT_INTERRUPTS = """
import signal, sys, time
seen = []
signal.signal(signal.SIGINT, lambda *_: seen.append(1))
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(40 + len(seen))
"""


def test_a_script_gets_a_private_server_its_arguments_and_its_input(tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit('the server imported this')")
    script = tmp_path / "my code" / "it's.py"
    script.parent.mkdir()
    script.write_text(
        "import sys, torch, rgpu\n"
        "print(torch.ones(3, device='rgpu').sum().item(), input(), sys.argv[1:])\n"
        "sys.exit(7)\n"
    )
    arguments = ["--server", "a b", "$HOME", "--", "--help"]
    command = [os.path.join(os.path.dirname(sys.executable), "outboard"), "run", "--local"]
    variables = {"CUDA_VISIBLE_DEVICES": "", "RGPU_OPSERVER": "not used", "RGPU_TOKEN": None}
    done = rig.run([*command, script, *arguments], tmp_path, "typed\n", **variables)
    assert (done.returncode, done.stdout) == (7, f"3.0 typed {arguments}\n"), done.stderr
    assert "CPU test mode" in done.stderr


@pytest.mark.slow
def test_ctrl_c_reaches_the_program_which_can_still_use_the_server():
    source = (
        "import time, torch, rgpu\n"
        "x = torch.ones(2, device='rgpu')\n"
        "try:\n    print(flush=True); time.sleep(100)\n"
        "finally:\n    print(x.tolist())\n"
    )
    command = [*RUN, "--local", "--device", "cpu", "--", sys.executable, "-c", source]
    with psutil.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        family = process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate()[0] == b"[1.0, 1.0]\n"
    assert process.returncode == 130
    assert len(family) == 3 and all(map(rig.is_gone, family))


def test_the_private_server_ends_when_the_command_is_killed():
    command = [*RUN, "--local", "--device", "cpu", "--", "sh", "-c", "echo; read line"]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        [server] = [child for child in process.children() if child.name() != "sh"]
        process.kill()
        rig.wait_until(lambda: rig.is_gone(server))


@pytest.mark.parametrize("sender", ["keyboard", "process"])
def test_at_a_terminal_an_interrupt_arrives_once(server, sender):
    ours, theirs = pty.openpty()
    command = [*RUN, "--server", server.address, "--", sys.executable, "-c", COUNT_INTERRUPTS]
    process = subprocess.Popen(command, preexec_fn=lambda: os.login_tty(theirs), pass_fds=[theirs])
    assert b"ready" in os.read(ours, 100)
    os.write(ours, b"\x03") if sender == "keyboard" else process.send_signal(signal.SIGINT)
    assert process.wait(rig.PATIENCE) == 41
    os.close(ours)
    os.close(theirs)


def test_a_running_server_is_used_with_any_command(server):
    command = [*RUN, "--server", f" tcp://{server.address}", "--", "sh", "-c"]
    done = rig.run([*command, "echo $RGPU_OPSERVER; kill -TERM $$"], RGPU_OPSERVER=None)
    assert (done.returncode, done.stdout) == (128 + signal.SIGTERM, f"{server.address}\n")


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["true"], 2, "one of --host HOST, --local or"),
        (["--local", "--server", "127.0.0.1:1", "true"], 2, "one of --host HOST, --local or"),
        (["--local", "missing.py"], 2, "no script 'missing.py'"),
        (["--server", "127.0.0.1:port", "true"], 2, "not an address"),
        (["--server", "127.0.0.1:1", "no-such-command"], 127, "Cannot run 'no-such-command'"),
        (["--local", "--device", "cuda", "true"], 1, "CUDA"),
    ],
)
def test_bad_usage_is_explained(arguments, code, words):
    done = rig.run([*RUN, *arguments], CUDA_VISIBLE_DEVICES="")
    assert done.returncode == code and words in done.stderr and "Traceback" not in done.stderr


def test_a_private_server_has_a_socket_that_only_its_user_can_open():
    source = (
        "import os, pathlib;"
        "path = pathlib.Path(os.environ['RGPU_OPSERVER'].removeprefix('unix:'));"
        "print(path.is_socket(), oct(path.parent.stat().st_mode & 0o777), path.parent)"
    )
    command = [
        *rig.OUTBOARD,
        "run",
        "--local",
        "--device",
        "cpu",
        "--",
        sys.executable,
        "-c",
        source,
    ]
    is_socket, mode, folder = rig.output_of(rig.run(command)).split()
    assert (is_socket, mode, os.path.exists(folder)) == ("True", "0o700", False)
