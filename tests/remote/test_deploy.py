import concurrent.futures
import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import released
import rig
from sshd import free_port, hosting

pytestmark = pytest.mark.slow

TEST_MODE = ("--device", "cpu", "--remote-python", sys.executable)
HAS_CUDA_12 = torch.__version__ < "2.15.0a0"  # Later releases are built for CUDA 13 only.
PYTHON_FOLDER = Path(sys._base_executable).parent


def fake(host, name, script):
    """Put a stand-in for a program first on the host's PATH."""
    folder = host.folder / "bin"
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    host.on_login(f"PATH={folder}:{PYTHON_FOLDER}:$PATH")


def assert_dead(done, *words):
    assert (done.returncode, done.stdout) == (1, "DEAD\n"), done.stderr
    assert all(word in done.stderr for word in words) and "Traceback" not in done.stderr, (
        done.stderr
    )


def test_a_bare_host_is_deployed_to_after_an_interruption_then_looked_after(host):
    """This installs torch with the pip settings that the tests themselves have."""
    settings = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
    settings |= {"PATH": f"{PYTHON_FOLDER}:/usr/bin:/bin", "PIP_NO_COMPILE": "0"}
    host.on_login("\n".join(f"export {name}={shlex.quote(v)}" for name, v in settings.items()))
    with psutil.Popen(host.deploy_command("--device", "cpu"), stderr=subprocess.PIPE) as first:
        assert any(b"torch" in line and b"Installing" not in line for line in first.stderr)
        first.kill()
    bare = host.folder / "bare"  # A Python that is named, and has no torch, makes the environment.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    done = host.deploy("--device", "cpu", "--remote-python", bare / "bin/python")
    assert not list(bare.rglob("torch"))
    assert rig.output_of(done).startswith("LISTENING unix:/")
    assert (
        "from the host's own pip index" in done.stderr and "Successfully installed" in done.stderr
    )
    again = host.deploy()
    assert again.stdout == done.stdout and "Installing" not in again.stderr
    assert host.deploy("--status").stdout.startswith(done.stdout.strip())
    assert "session 1 opened" in host.deploy("--logs").stdout
    server = psutil.Process(
        released.json_of("deploy", host.deploy("--status", "--json").stdout)["servers"][0]["pid"]
    )
    assert "Stopped 1 server" in host.deploy("--stop").stdout and rig.is_gone(server)
    assert_dead(host.deploy("--status"), "No server is running")
    rig.output_of(host.deploy("--remove"))
    assert list(host.home.iterdir()) == []


def test_two_deployments_at_once_make_one_server_and_another_user_gets_their_own(host, deployed):
    odd = host.folder / 'my "env" $HOME'
    odd.symlink_to(sys.prefix)
    flags = ("--device", "cpu", "--remote-python", odd / "bin/python")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        both = list(pool.map(lambda _: host.deploy(*flags), range(2)))
    assert rig.output_of(both[0]) == rig.output_of(both[1]) != rig.output_of(deployed.deploy())
    said = both[0].stderr + both[1].stderr
    assert said.count("Starting the server") == 1 and "The lock is held by" in said


def test_a_server_that_cannot_start_is_dead_with_its_cause_and_its_log(host):
    done = host.deploy(*TEST_MODE, "--remote-port", host.port)
    assert_dead(done, "already listening", "~/opserver.log")


def test_a_host_that_forbids_tunnels_is_named(tmp_path):
    with hosting(tmp_path, "AllowTcpForwarding no") as host:
        assert_dead(host.deploy(*TEST_MODE), "AllowTcpForwarding")


def test_a_host_that_forwards_only_ports_works_with_a_remote_port(tmp_path):
    with hosting(tmp_path, "AllowStreamLocalForwarding no") as host:
        assert_dead(host.deploy(*TEST_MODE), "--remote-port 0")
        done = host.deploy("--remote-port", 0)
        assert rig.output_of(done).startswith("LISTENING 127.0.0.1:")
        assert host.deploy().stdout == done.stdout
        assert_dead(host.deploy("--remote-port", ""), "AllowStreamLocalForwarding")


@pytest.mark.parametrize("level", ["INFO", "QUIET"])
@pytest.mark.parametrize("is_revoked", [False, True])
def test_a_host_key_that_ssh_distrusts_is_shown_and_gets_no_tunnel(host, level, is_revoked):
    known = host.folder / "known_hosts"
    kept, other = known.read_text(), (host.folder / "stranger.pub").read_text()
    known.write_text(f"@revoked {kept}" if is_revoked else f"{kept.split()[0]} {other}")
    lax = ("-o", "StrictHostKeyChecking=no", "-o", f"LogLevel={level}")
    warning = "REVOKED HOST KEY" if is_revoked else "IDENTIFICATION HAS CHANGED"
    assert_dead(host.deploy(*TEST_MODE, *lax), warning, "allows no tunnel")
    assert list(host.home.iterdir()) == []
    assert_dead(host.deploy("--status", *lax), warning, "No server is running")
    known.write_text(kept)


def test_a_new_host_key_that_ssh_accepts_is_mentioned(host):
    (host.folder / "known_hosts").write_text("")
    done = host.deploy("--status", "-o", "StrictHostKeyChecking=accept-new")
    assert_dead(done, "Permanently added", "No server is running")


def test_logins_that_fail_are_named(host):
    assert_dead(host.deploy(key="stranger"), "Permission denied", "-i")
    assert_dead(host.deploy(port=free_port()), "Connection refused", "host is up")
    host.on_login("sleep 20")
    assert_dead(host.deploy("--timeout", "1"), "--timeout")
    known = host.folder / "known_hosts"
    kept = known.read_text()
    known.write_text("")
    assert_dead(host.deploy("-o", "StrictHostKeyChecking=yes"), "Host key verification failed")
    known.write_text(kept)


@pytest.mark.parametrize("name", ["-oProxyCommand=touch x", "a b", "$(id)", "", "gpubox:22"])
def test_what_is_not_a_host_never_reaches_ssh(name):
    done = rig.run([*rig.OUTBOARD, "deploy", "--", name])
    assert done.returncode == 2 and ("not a host" in done.stderr or "--ssh-port 22" in done.stderr)


def test_what_a_host_lacks_is_named_before_any_download(host):
    if rig.has_gpu():
        pytest.skip("the stand-ins cannot hide a real driver")
    fake(host, "nvidia-smi", "echo 'NVIDIA-SMI has failed'; exit 9")
    assert_dead(host.deploy(), "no working NVIDIA driver", "NVIDIA-SMI has failed", "--device cpu")
    fake(host, "nvidia-smi", "case $1 in *driver*) echo 470.57.02;; *) echo 8.0;; esac")
    assert_dead(host.deploy(), "too old: it is 470.57.02", "525" if HAS_CUDA_12 else "580")
    fake(host, "old", "[ $1 = -V ] && echo Python 3.8.10")
    assert_dead(host.deploy("--remote-python", "old"), "3.11 or later", "too old: Python 3.8.10")
    assert_dead(host.deploy("--remote-python", "/no/python"), "/no/python does not run")
    prefix = "import shutil, types; shutil.disk_usage = lambda _: types.SimpleNamespace(free=10**9)"
    fake(host, "python3", f'exec {sys._base_executable} -I -c "{prefix}; $3"')
    assert_dead(host.deploy("--device", "cpu"), "too little disk")
    assert not list(host.home.rglob("environments"))


def test_the_drivers_build_is_asked_of_the_mirror_whose_password_stays_hidden(
    host, machine, mock_libraries
):
    driver = "550.54.15" if HAS_CUDA_12 else "580.65.06"
    machine.has("", system=f"driver={driver}")
    host.on_login(
        f"export LD_LIBRARY_PATH={mock_libraries} MOCK_NVML={machine.file} PIP_RETRIES=0 "
        f"PIP_CONFIG_FILE=/dev/null PATH={PYTHON_FOLDER}:$PATH"
    )
    done = host.deploy("--index-url", f"http://me:secret@127.0.0.1:{host.port}/simple")
    build = "+cu126 for driver" if HAS_CUDA_12 else "(cu132)"
    assert_dead(done, build, driver, f"127.0.0.1:{host.port}/simple", "pip failed")
    assert "secret" not in done.stderr


def test_a_record_of_a_newer_format_is_left_alone(host):
    record = host.home / f".local/share/outboard/deploy/choices/{os.uname().nodename}.json"
    record.parent.mkdir(parents=True)
    record.write_text('{"version": 2}')
    assert_dead(host.deploy(*TEST_MODE), "format version 2", "Upgrade outboard")
    assert record.read_text() == '{"version": 2}'
