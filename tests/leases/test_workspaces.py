import json
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

import network
import released
import rig
from outboard.process.table import Processes
from outboard.remote import builds

IMAGE = "localhost/base"


@pytest.fixture
def engine(host, tmp_path):
    """podman with a store of its own, an image of busybox, and three GPUs. CDI knows only two."""
    network.needs("podman", "runc", "busybox")
    if os.getuid() != 0:
        rig.lacking("root, to add a CDI spec")
    uuids = [f"GPU-{uuid.uuid4()}" for _ in range(3)]
    host.machine.has(*(f"uuid={each}" for each in uuids))
    devices = [
        {
            "name": each,
            "containerEdits": {
                "deviceNodes": [{"path": f"/dev/nvidia{n}", "hostPath": "/dev/null"}]
            },
        }
        for n, each in enumerate(uuids[:2])
    ]
    spec = Path(f"/run/cdi/{uuids[0]}.json")
    spec.parent.mkdir(exist_ok=True)
    spec.write_text(
        json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices})
    )
    store, podman = host.folder / "engine", host.folder / "podman"
    (tmp_path / "containers.conf").write_text('[containers]\nnetns = "none"\n')
    flags = (
        f"--root {store}/r --runroot {store}/u --tmpdir {store}/t --runtime runc "
        "--cgroup-manager cgroupfs --events-backend none"
    )
    podman.write_text(
        f'#!/bin/sh\nCONTAINERS_CONF={tmp_path}/containers.conf exec podman {flags} "$@"\n'
    )
    podman.chmod(0o755)
    (tmp_path / "root/bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), tmp_path / "root/bin")
    for name in ("sh", "ls", "sleep", "df", "cat"):
        (tmp_path / "root/bin" / name).symlink_to("busybox")
    subprocess.run(
        [
            podman,
            "import",
            "--quiet",
            shutil.make_archive(tmp_path / "base", "tar", tmp_path / "root"),
            IMAGE,
        ],
        check=True,
        capture_output=True,
    )
    host.machine.variables |= {"OUTBOARD_ENGINE": podman, "HOME": tmp_path / "my home"}
    yield lambda *arguments: rig.output_of(rig.run([podman, *arguments]))
    subprocess.run([podman, "rm", "--all", "--force", "--time", "0"], capture_output=True)
    subprocess.run(["umount", "--quiet", store / "r/overlay"], check=False)
    spec.unlink()


@pytest.mark.slow
def test_a_workspaces_whole_life(host, engine, tmp_path):
    def inside(lines, *flags):
        return rig.output_of(host.run("workspace", "run", "lab", *flags, "--", "sh", "-c", lines))

    def leased():
        return [len(lease["gpus"]) for lease in host.status()["leases"]]

    host.serve("")
    rig.output_of(host.run("workspace", "deploy", "lab", "--image", IMAGE))
    seen = inside("echo tool > /bin/tool; echo data > notes; ls /dev/nvidia*; df -m /dev/shm")
    assert (
        seen.split()[0] == "/dev/nvidia0"
        and "nvidia1" not in seen
        and " 16384 " in seen
        and leased() == [1]
    )
    shell = ["sh", "-c", 'for word; do echo -n "$word|"; done', "sh"]
    odd = ["--wait", "--num-gpus", "3", "--", "--help", "$x"]
    shown = host.run("workspace", "run", "lab", "--num-gpus", 1, *shell, *odd)
    assert rig.output_of(shown).split("|")[:-1] == odd
    refused = host.run("workspace", "start", "lab", "--num-gpus", 4)
    assert "left running" in refused.stderr and leased() == [1]
    assert inside("ls /dev/nvidia*; cat /bin/tool notes", "--num-gpus", 2).split() == [
        "/dev/nvidia0",
        "/dev/nvidia1",
        "tool",
        "data",
    ]
    inside(
        "(trap 'sleep 1; echo saved > last; exit' TERM; while :; do sleep 1; done) >/dev/null 2>&1 "
        "&"
    )
    rig.output_of(host.run("lease", "release", host.status()["leases"][0]["id"]))
    folder = tmp_path / "my home/workspace/lab"
    assert (folder / "last").read_text() == "saved\n" and leased() == []
    engine("start", f"outboard-{os.getuid()}-lab")
    assert "no lease for" in host.status()["alerts"][0]
    rig.output_of(host.run("workspace", "stop", "lab"))
    rig.output_of(host.run("workspace", "start", "lab"))
    listed = released.json_of("workspace list", host.run("workspace", "list", "--json").stdout)
    assert leased() == [2] and listed["workspaces"][0]["state"] == "running"
    rig.output_of(host.run("workspace", "retire", "lab"))
    assert (leased(), engine("ps", "-aq"), (folder / "notes").stat().st_uid) == (
        [],
        "",
        os.getuid(),
    )
    assert "outboard" not in engine("images")


@pytest.mark.slow
def test_mounts_and_ports_are_remembered_and_a_container_is_known_without_cgroups(
    host, engine, tmp_path, monkeypatch
):
    def inside(lines, *flags):
        return host.run("workspace", "run", "lab", *flags, "--", "sh", "-c", lines)

    (data := tmp_path / "my data").mkdir()
    (data / "a").write_text("rows")
    flags = ["--image", IMAGE, "--mount", f"{data}:/in", "--gpu-memory", "2G"]
    rig.output_of(host.run("workspace", "deploy", "lab", *flags))
    done = inside("cat /in/a; echo x > /in/b")
    assert done.stdout == "rows" and "Read-only" in done.stderr
    assert host.status()["leases"][0]["gpu_memory_bytes"] == 2 << 30
    number, pid = engine("inspect", "-f", "{{.Id}} {{.State.Pid}}", "outboard-0-lab").split()
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda p: b"" if p.name == "cgroup" else read(p))
    found = [Processes().is_in(Processes().find(n), number) for n in (int(pid), os.getpid())]
    assert found == [True, False]
    assert "workspace stop" in inside("true", "--mount", f"{data}:/in:rw").stderr
    rig.output_of(host.run("workspace", "stop", "lab"))
    rig.output_of(inside("echo x > /in/b", "--mount", f"{data}:/in:rw", "--root"))
    assert (data / "b").exists()


@pytest.mark.slow
def test_a_port_is_offered_on_loopback_alone(host, engine, tmp_path):
    host.machine.variables["OUTBOARD_ENGINE"] = noting = tmp_path / "podman"
    noting.write_text(  # It never starts one, which would listen on this machine's own loopback.
        f'#!/bin/sh\necho "$@" >>{tmp_path}/calls\n'
        f'[ $1 != start ] && exec {host.folder}/podman "$@"'
    )
    noting.chmod(0o755)
    host.run("workspace", "deploy", "lab", "--image", IMAGE, "--port", "9000:8888")
    assert " --publish=127.0.0.1:9000:8888 " in (tmp_path / "calls").read_text()
    assert host.run("workspace", "create", "b", "--port", "0.0.0.0:80:80").returncode == 2


def test_the_default_image_fits_the_gpus():
    assert builds.image_for("2.13.0+cpu", "550.1", [80], "x86_64").endswith(
        "pytorch:2.13.0-cuda12.6-cudnn9-runtime"
    )


@pytest.mark.slow
def test_a_failure_halfway_leaves_nothing_behind(host, engine):
    done = host.run("workspace", "deploy", "lab", "--image", IMAGE, "--num-gpus", 3)
    assert done.returncode == 1 and "nvidia-ctk cdi generate" in done.stderr
    spec = next(
        path for path in Path("/run/cdi").iterdir() if path.stem in host.machine.file.read_text()
    )
    spec.write_text(spec.read_text().replace("/dev/nvidia", "/dev/other"))
    done = host.run("workspace", "deploy", "lab", "--image", IMAGE)
    assert done.returncode == 1 and "should see its 1 GPU(s), and sees 0" in done.stderr
    assert (host.status()["leases"], engine("ps", "-aq")) == ([], "")
    assert "none" in host.run("workspace", "list").stdout
    for flags in (
        ["--", "../x"],
        ["--", "-rm"],
        ["a b"],
        ["a", "--image=--privileged"],
        ["a", "--folder", "/tmp/a,src=/etc"],
    ):
        done = host.run("workspace", "create", *flags)
        assert done.returncode == 1 and (
            "cannot" in done.stderr or "is not the name" in done.stderr
        )


def test_a_workspace_sees_only_its_own_processes_where_the_site_shares_the_hosts(
    host, engine, tmp_path
):
    with (tmp_path / "containers.conf").open("a") as file:
        file.write('pidns = "host"\n')
    host.serve("")
    rig.output_of(host.run("workspace", "deploy", "lab", "--image", IMAGE))
    seen = host.run("workspace", "run", "lab", "--", "ls", "-l", "/proc/self/ns/pid")
    theirs = rig.output_of(seen).split()[-1]
    assert theirs.startswith("pid:") and theirs != os.readlink("/proc/self/ns/pid")
