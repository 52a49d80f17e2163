import hashlib
import json
import os
import random
import signal
import time

import psutil
import pytest

import rig
from proxy import Proxy

pytestmark = pytest.mark.slow

MEGABYTE = 1 << 20
ECHO = "import sys\nfor line in sys.stdin: print(line, end='')"


@pytest.fixture
def link(laptop):
    with Proxy(laptop.host.port) as proxy:
        laptop.port = int(proxy.address.rpartition(":")[2])
        laptop.host.trust(laptop.port)
        yield proxy


def test_a_cut_while_sending_or_fetching_costs_only_what_was_on_its_way(laptop, link):
    data = random.Random(0).randbytes(24 * MEGABYTE)
    laptop.write("in.bin", data)
    link.after(
        "up", 16 * MEGABYTE, lambda: (link.cut(), link.after("down", 16 * MEGABYTE, link.cut))
    )
    done = laptop.run("--", "sh", "-c", "echo once >>count; cp in.bin out.bin; sha256sum <in.bin")
    assert rig.output_of(done).split()[0] == hashlib.sha256(data).hexdigest()
    assert link.traps_sprung == 2 and (laptop.root / "out.bin").read_bytes() == data
    assert sorted(os.listdir(laptop.root)) == ["count", "in.bin", "out.bin"]
    assert laptop.read("count") == "once\n" and max(link.passed.values()) < 32 * MEGABYTE


def test_a_command_that_is_killed_while_sending_starts_nothing_and_the_next_goes_on(laptop, link):
    laptop.write("in.bin", random.Random(0).randbytes(24 * MEGABYTE))
    link.after("up", 20 * MEGABYTE, lambda: (process.kill(), link.cut()))
    process = laptop.spawn(laptop.command("--", "true"))
    assert process.wait(rig.PATIENCE) == -signal.SIGKILL and laptop.listed() == []
    (partial,) = (file for file in laptop.on_host("projects/*/incoming/*.true-*"))
    rig.wait_until(lambda: time.time() - partial.stat().st_mtime > 1)
    before = link.passed["up"]
    assert rig.output_of(laptop.run("--", "stat", "-c%s", "in.bin")) == str(24 * MEGABYTE)
    assert link.passed["up"] - before < 10 * MEGABYTE


def test_an_edit_in_a_large_project_sends_little_and_a_run_only_its_output(laptop, link):
    for number in range(10_000):
        laptop.write(f"package{number % 100}/module{number}.py", f"VALUE = {number}\n")
    laptop.git("init")
    laptop.write("main.py", "print(1)")
    assert rig.output_of(laptop.run("main.py")) == "1"
    laptop.write("main.py", "print(2); input(); print('x' * 1_000_000); input()")
    before = link.passed["up"]
    process = laptop.spawn(laptop.command("main.py"))
    assert process.stdout.readline() == "2\n" and link.passed["up"] - before < 100_000
    before = sum(link.passed.values())
    print(file=process.stdin, flush=True)
    assert len(process.stdout.readline()) == 1_000_001
    assert sum(link.passed.values()) - before < 1_020_000
    process.communicate("\n")


def test_cuts_while_it_runs_lose_and_repeat_nothing(laptop, link):
    process = laptop.spawn(laptop.command("--", "python", "-c", ECHO))
    print("first", file=process.stdin, flush=True)
    assert process.stdout.readline() == "first\n"
    link.after("up", 300_000, lambda: (link.cut(), link.after("down", 500_000, link.cut)))
    text = "".join(f"{number}\n" for number in range(400_000))
    output, errors = process.communicate(text, timeout=rig.PATIENCE)
    assert (process.returncode, link.traps_sprung, output == text) == (0, 2, True), errors


@pytest.mark.skipif(not rig.IS_FULL, reason="it waits for the silence to be noticed")
def test_a_link_that_goes_silent_is_opened_again(laptop, link):
    process = laptop.spawn(laptop.command("--", "python", "-c", ECHO))
    print("first", file=process.stdin, flush=True)
    assert process.stdout.readline() == "first\n"
    link.go_silent()
    assert process.communicate("second\n", timeout=rig.PATIENCE)[0] == "second\n"
    assert link.swallowed["up"]


@pytest.mark.parametrize("how", ["killed", "hung up", "interrupted offline"])
def test_a_run_outlives_the_laptops_command(laptop, link, how):
    process = laptop.spawn(
        laptop.command("--", "sh", "-c", "echo 1; read a; echo $a | tee f; exit 4")
    )
    assert process.stdout.readline() == "1\n"
    if how == "interrupted offline":
        link.server_port = None
        link.cut()
        assert "The run goes on" in process.stderr.readline()
    numbers = {"killed": signal.SIGKILL, "hung up": signal.SIGHUP}
    os.killpg(process.pid, numbers.get(how, signal.SIGINT))
    process.wait(rig.PATIENCE)
    if not link.server_port:
        assert [run["state"] for run in laptop.listed()] == ["unknown"]
        link.server_port = laptop.host.port
    (run,) = laptop.listed()
    done = laptop.runs("attach", run["name"], input="2\n")
    assert (run["state"], done.returncode, done.stdout) == ("running", 4, "1\n2\n")
    assert laptop.read("f") == "2\n"


def test_a_run_that_the_host_lost_says_so_and_keeps_its_files(laptop):
    name = laptop.detach("--", "sh", "-c", "echo saved >checkpoint; exec sleep 1000")
    rig.wait_until(lambda: any(path.stat().st_size for path in laptop.on_host("**/checkpoint")))
    for record in ("run", "program"):
        fields = json.loads(laptop.on_host(f"runs/{name}/{record}.json")[0].read_text())
        psutil.Process(fields["pid"]).kill()
    done = laptop.runs("attach", name)
    assert done.returncode == 1 and "was lost" in done.stderr
    assert laptop.read("checkpoint") == "saved\n"


def test_a_full_disk_is_named_and_loses_no_output_exit_code_or_result(alone):
    (disk := alone.host.folder / "disk").mkdir()
    alone.host.on_login(f"export XDG_DATA_HOME={disk}")
    with rig.small_disk(disk, 12 * MEGABYTE):
        alone.write("big", random.Random(0).randbytes(16 * MEGABYTE))
        done = alone.run("--", "echo", "ran")
        assert (done.returncode, done.stdout) == (1, "") and "No space left" in done.stderr
        assert "XDG_DATA_HOME" in done.stderr and alone.listed() == []
        (alone.root / "big").unlink()
        source = "echo kept >result; cat /dev/zero >filler; seq 100000; exit 6"
        name = alone.detach("--", "sh", "-c", source)
        done = alone.runs("attach", name)
        assert (done.returncode, done.stdout.split()[-1]) == (6, "100000"), done.stderr
        assert len(done.stdout.split()) == 100_000 and alone.read("result") == "kept\n"
        (alone.root / "filler").unlink()
        rig.output_of(alone.runs("remove", "--force", name))
        assert rig.output_of(alone.run("--", "cat", "result")) == "kept"
        rig.output_of(alone.host.deploy("--remove"))
        assert not [path for path in disk.rglob("*") if not path.is_dir()]


def test_a_host_that_answers_with_paths_outside_the_project_writes_nothing(laptop, tmp_path):
    laptop.git("init")
    (outside := tmp_path / "outside").mkdir()
    (laptop.root / "link").symlink_to(outside)
    laptop.write("env/pyvenv.cfg")
    laptop.await_end(name := laptop.detach("--", "true"))
    (records,) = laptop.on_host(f"runs/{name}")
    paths = ["../escape", f"{records}/absolute", "link/x", ".git/hooks/x", ".GIT/y", "env/x", "ok"]
    for path in paths:
        (file := records / "files" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("x")
        os.utime(file, ns=(1, 1))
    files = {path: ["file", 1, 1, ""] for path in paths}
    (records / "results.json").write_text(json.dumps({"version": 1, "files": files}))
    before = set(tmp_path.rglob("*"))
    done = laptop.runs("fetch", name)
    assert set(tmp_path.rglob("*")) - before == {laptop.root / "ok"}
    assert all(path in done.stderr for path in paths)
