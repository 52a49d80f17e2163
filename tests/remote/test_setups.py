"""Wherever plain ssh works, outboard works, or names the cause and a way out."""

import concurrent.futures
import contextlib
import functools
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

import indexes
import network
import rig
from sshd import free_port, hosting

pytestmark = pytest.mark.slow

TEST_MODE = ("--device", "cpu", "--remote-python", sys.executable)
SUM = "import torch; print(torch.ones(2).cuda().sum().item())"
NO_LOCKS = """
#include <errno.h>
int flock(int descriptor, int operation) { errno = ENOLCK; return -1; }
"""


def configure(host, text=""):
    """Return the options that reach this host as `box`, by a file alone."""
    (file := host.folder / "ssh_config").write_text(
        f"{text}\nHost *\nHostName 127.0.0.1\nPort {host.port}\nIdentityFile {host.folder}/id\n"
        + "\n".join(host.options)
    )
    return ["-F", str(file)]


def outboard(tmp_path, *arguments, **variables):
    (project := tmp_path / "project").mkdir(exist_ok=True)
    return rig.run([*rig.OUTBOARD, *arguments], cwd=project, RGPU_TOKEN=None, **variables)


def echo(tmp_path, options, *command, **variables):
    how = ("--host", "box", *options, *TEST_MODE, "--on-host")
    return outboard(tmp_path, "run", *how, "--", *(command or ("echo", "ok")), **variables)


def test_settings_that_are_meant_for_other_uses_of_ssh(host, tmp_path):
    lines = ["RequestTTY force", "RemoteCommand tmux", "SessionType none", "StdinNull yes"]
    lines += ["LogLevel DEBUG3", "PermitLocalCommand yes", "LocalCommand echo hello"]
    lines += [
        "ExitOnForwardFailure yes",
        f"LocalForward 127.0.0.1:{host.port} 127.0.0.1:{host.port}",
    ]
    lines += [f"ControlPath {tmp_path}/missing/%C", "ControlMaster auto", "ControlPersist 10"]
    done = echo(tmp_path, configure(host, "\n".join([*lines, "AddressFamily inet"])))
    assert rig.output_of(done) == "ok" and "debug" not in done.stderr


def test_the_users_remote_forward_lends_the_host_an_index(host, tmp_path):
    indexes.wheel(tmp_path / "alpha", "alpha", "1")
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        lent = f"127.0.0.1:{free_port()}"
        options = configure(host, f"RemoteForward {lent} 127.0.0.1:{index.server_port}")
        settings = (
            f"[global]\nrequire-virtualenv = 1\n[install]\nuser = 1\nindex-url = http://{lent}"
        )
        (tmp_path / "pip.conf").write_text(settings)
        host.on_login(f"export PIP_CONFIG_FILE={tmp_path}/pip.conf")
        (tmp_path / "project").mkdir()
        (tmp_path / "project/pylock.toml").write_text('[[packages]]\nname = "alpha"\nversion = "1"')
        command = ("--", "python", "-c", "import alpha; print(alpha.VERSION)")
        done = outboard(tmp_path, "run", "--host", "box", *options, "--on-host", *command)
        index.shutdown()
    assert rig.output_of(done) == "1"


def test_a_site_with_two_factors_is_reached_through_the_users_own_master(host, tmp_path):
    path = f"/tmp/outboard-test-{os.getpid()}-%%-%p"
    options = configure(host, f"ControlMaster auto\nControlPath {path}\nControlPersist 600")
    assert rig.output_of(echo(tmp_path, options)) == "ok"  # This login becomes their master.
    keys = (host.folder / "id.pub").read_text()
    try:
        (host.folder / "id.pub").write_text("")
        for _ in range(2):
            how = ("--host", "box", *options, *TEST_MODE, "--", sys.executable, "-c", SUM)
            assert rig.output_of(outboard(tmp_path, "run", *how)) == "2.0"
        assert host.logins() == 1
    finally:
        (host.folder / "id.pub").write_text(keys)
        rig.output_of(rig.run(["ssh", *options, "-O", "exit", "box"]))


def test_slow_prompts_and_start_up_files(tmp_path):
    """These all wait, so they run side by side."""

    def slow_jump_host(host, folder):
        subprocess.run(
            ["ssh-keygen", "-qt", "ed25519", "-N", "phrase", "-f", folder / "k"], check=True
        )
        with (host.folder / "id.pub").open("a") as keys:
            keys.write((folder / "k.pub").read_text())
        (folder / "ask").write_text("#!/bin/sh\nsleep 14; echo phrase")
        (folder / "ask").chmod(0o755)
        text = f"Host box\nProxyJump gate\nHost gate\nIdentityFile {folder}/k\nBatchMode no"
        asking = {"SSH_ASKPASS": folder / "ask", "SSH_ASKPASS_REQUIRE": "force"}
        return echo(folder, configure(host, text), **asking)

    def with_profile(lines):
        def attempt(host, folder):
            host.on_login(lines)
            return echo(folder, configure(host))

        return attempt

    def run(number, attempt):
        (folder := tmp_path / str(number)).mkdir()
        with hosting(folder) as host:
            return attempt(host, folder)

    profiles = [f"exec sh -c 'cat >{tmp_path}/read'", "read answer", "sleep 14"]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        attempts = [slow_jump_host, *map(with_profile, profiles)]
        jumped, swapped, asked, slow = pool.map(run, range(4), attempts)
    assert rig.output_of(jumped) == rig.output_of(slow) == "ok"
    assert "~/.bashrc, starts another shell" in swapped.stderr and swapped.returncode == 1
    assert "~/.bashrc, waits for input" in asked.stderr and not (tmp_path / "read").read_text()


@pytest.mark.parametrize(
    ("refusal", "advice"),
    [
        ('Please login as the user "ubuntu" rather than the user "root".', "ubuntu@"),
        ("Error: Your SSH client does not support PTY", "exposed TCP"),
        ("Only rsync is allowed", "allows no commands"),
    ],
)
def test_a_refusal_on_stdout_is_quoted(host, tmp_path, refusal, advice):
    host.on_login(f"printf '%s' '{refusal}'; exit 1")
    done = echo(tmp_path, configure(host))
    assert done.returncode == 1 and refusal in done.stderr and advice in done.stderr


def test_a_full_home_with_no_locks_and_variables_for_another_python(tmp_path):
    network.needs("gcc")
    (tmp_path / "locks.c").write_text(NO_LOCKS)
    rig.output_of(rig.run(["gcc", "-shared", "-fPIC", "-o", "locks.so", "locks.c"], cwd=tmp_path))
    (tmp_path / "shadow").mkdir()
    for module in ("msgspec", "random"):
        (tmp_path / f"shadow/{module}.py").write_text("raise SystemExit('shadowed')")
    with hosting(tmp_path) as host, rig.small_disk(host.home, 1 << 16):
        with contextlib.suppress(OSError):
            (host.home / "filler").write_bytes(bytes(1 << 20))
        options = configure(host)
        done = host.deploy(*TEST_MODE)
        assert done.stdout == "DEAD\n" and "XDG_DATA_HOME" in done.stderr
        host.on_login(
            "".join(f"export XDG_{k}_HOME={tmp_path}/{k}\n" for k in ("DATA", "CACHE", "CONFIG"))
            + f"export LD_PRELOAD={tmp_path}/locks.so PYTHONHOME=/nowhere PYTHONINSPECT=1 "
            f"PYTHONPATH={tmp_path}/shadow TMPDIR=/nowhere LC_ALL=POSIX PATH=/nowhere"
        )
        try:
            with concurrent.futures.ThreadPoolExecutor() as pool:
                both = list(pool.map(lambda _: host.deploy(*TEST_MODE), range(2)))
            assert rig.output_of(both[0]) == rig.output_of(both[1])
            assert rig.output_of(host.run(SUM)) == "2.0"
            assert rig.output_of(echo(tmp_path, options)) == "ok"
            status = json.loads(host.deploy("--status", "--json").stdout)
            assert status["log"].startswith(f"{tmp_path}/DATA/")
        finally:
            rig.output_of(host.deploy("--remove"))
        assert not [path for path in (tmp_path / "DATA").rglob("*") if not path.is_dir()]


def test_a_host_that_ends_processes_at_logout_is_named(tmp_path):
    network.needs("unshare")
    if os.geteuid() != 0 or not os.path.isdir("/etc/systemd"):
        rig.lacking("root, and /etc/systemd")
    (tmp_path / "systemd").mkdir()
    (tmp_path / "systemd/logind.conf").write_text(
        "[Login]\nKillUserProcesses=yes\nKillExcludeUsers="
    )
    enter = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount --bind {tmp_path}/systemd /etc/systemd && exec "$@"',
    ]
    with hosting(tmp_path, enter=[*enter, "sh"]) as host:
        assert "loginctl enable-linger" in echo(tmp_path, configure(host)).stderr
