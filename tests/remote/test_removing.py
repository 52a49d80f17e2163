import json
import os
import subprocess
import sys
import time

import pytest

import rig

pytestmark = pytest.mark.slow

TEST_MODE = ("--device", "cpu", "--remote-python", sys.executable)
WEIGHTS = "import torch; print(torch.nn.Linear(99, 99).cuda().bias.sum().item() < 99, flush=True)"
TOKEN = 'version = 1\ntoken = "the-users-own"\n'


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o600)
    return path


def test_linked_folders_are_emptied_and_the_users_own_files_stay(host):
    scratch, root = host.folder / "scratch", host.home / ".local/share/outboard/deploy"
    theirs = ["code/notes.txt", "root/thesis.tex", "uploads/served-0123456789abcdef/entry"]
    for name in theirs:
        write(scratch / name)
    for link, name in (
        (root, "root"),
        (root / "code", "code"),
        (host.home / ".cache/outboard/uploads", "uploads"),
    ):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(scratch / name)
    token = write(host.home / ".config/outboard/token.toml", TOKEN)
    rig.output_of(host.deploy(*TEST_MODE))
    assert rig.output_of(host.run(WEIGHTS)) == "True"
    assert len(files_in(scratch / "uploads")) > 1 and len(files_in(scratch / "code")) > 1
    socket = host.deploy("--status").stdout.split()[1].removeprefix("unix:")
    rig.output_of(host.deploy("--remove"))
    assert files_in(scratch) == theirs and not os.path.exists(os.path.dirname(socket))
    assert files_in(host.home) == [".config/outboard/token.toml"] and token.read_text() == TOKEN


def test_what_cannot_be_removed_is_named(host):
    rig.output_of(host.deploy(*TEST_MODE))
    stuck = host.home / ".cache/outboard/compiled/deployed/busy"
    stuck.mkdir()
    with rig.small_disk(stuck, 1 << 20):
        done = host.deploy("--remove")
    assert (
        done.returncode == 1 and str(stuck.parent) in done.stderr and "Removed" not in done.stdout
    )
    rig.output_of(host.deploy("--remove"))
    assert files_in(host.home) == []


@pytest.mark.parametrize("way", [(), ("--remote-port", "0")], ids=["socket", "port"])
def test_removing_checks_and_asks_before_it_ends_a_program(host, way):
    rig.output_of(host.deploy(*TEST_MODE, *way))
    source = f"{WEIGHTS}; input(); print(torch.ones(1).cuda().item(), flush=True); input()"
    if way:  # With no tunnel, as from the host itself.
        record = json.loads(next(host.home.rglob("servers/*/*.json")).read_text())
        command = [*rig.OUTBOARD, "run", "--server", f"127.0.0.1:{record['port']}"]
    else:
        record, command = {"token": None}, host.run_command()
    variables = rig.environment(RGPU_TOKEN=record["token"])
    command += ["--", sys.executable, "-c", source]
    with subprocess.Popen(command, env=variables, stdin=-1, stdout=-1, text=True) as program:
        assert program.stdout.readline() == "True\n"
        other = write(host.home / ".local/share/outboard/deploy/servers/node2/0.json", "{}")
        shared = host.deploy("--remove", input="y\n")
        assert shared.returncode == 1 and "node2 shares this home" in shared.stderr
        other.unlink()
        for answer in ("", "n\n"):
            refused = host.deploy("--remove", input=answer)
            assert refused.returncode == 1 and "Nothing was stopped" in refused.stderr
        print(file=program.stdin, flush=True)
        assert program.stdout.readline() == "1.0\n"
        assert "with 1 session" in rig.output_of(host.deploy("--remove", input="y\n"))
        program.communicate("\n")
    assert files_in(host.home) == []


def test_a_host_as_the_last_release_left_it_loses_its_inputs_and_keeps_its_options(host):
    root, node = host.home / ".local/share/outboard/deploy", os.uname().nodename
    choices = {"device": "cpu", "remote_port": 0, "remote_python": sys.executable}
    write(
        root / f"choices/{node}.json",
        json.dumps(choices | {"index_url": "", "cache_gb": 20.0, "version": 1}),
    )
    (root / "servers" / node).mkdir(parents=True)
    os.utime(root / "servers", (0, time.time() - 1))
    write(host.home / ".config/outboard/token.toml", TOKEN)
    inputs = write(host.home / ".cache/outboard/uploads/0123456789abcdef" / ("0" * 64), "a record")
    assert rig.output_of(host.deploy()).startswith("LISTENING unix:/") and not inputs.exists()
    assert root.parent.stat().st_mode & 0o077 == 0
    rig.output_of(host.deploy("--remove"))
    assert files_in(host.home) == []
