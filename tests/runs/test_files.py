"""What goes to the host, what stays there, and what comes back."""

import json
import os

import pytest

import rig

pytestmark = pytest.mark.slow

SHOW = """
    import json, os
    paths = (os.path.join(top, name)[2:] for top, _, names in os.walk(".") for name in names)
    print(json.dumps({p: os.readlink(p) if os.path.islink(p) else open(p).read() for p in paths}))
"""
ODD = ['a b/it\'s "x".txt', "данные/$(id);.txt", "-rf", "new\nline", os.fsdecode(b"\xff")]


def there(laptop, *options):
    return json.loads(rig.output_of(laptop.python(SHOW, *options)))


def test_the_host_follows_each_change_and_never_gets_what_is_ignored(laptop, tmp_path):
    laptop.git("init")
    files = {
        ".gitignore": ".env\ndata/\n",
        "mod.py": "A = 1",
        "was/file": "",
        **dict.fromkeys(ODD, "x"),
    }
    for path, text in {**files, ".env": "hunter2", "data/x": "data"}.items():
        laptop.write(path, text)
    (tmp_path / "outside").write_text("hunter2")
    (laptop.root / "out").symlink_to(tmp_path / "outside")
    (laptop.root / "in").symlink_to(laptop.root / "mod.py")
    links = {"out": str(tmp_path / "outside"), "in": "mod.py"}
    assert there(laptop) == files | links
    kept = [file for file in laptop.on_host("projects/**/*") if not file.is_symlink()]
    assert not any(b"hunter2" in file.read_bytes() for file in kept if file.is_file())
    assert there(laptop, "--include", "data", "--include", "out") == files | links | {
        "data/x": "data",
        "out": "hunter2",
    }
    assert rig.output_of(laptop.python("import mod; print(mod.A)")) == "1"
    before = (laptop.root / "mod.py").stat()
    os.utime(laptop.write("mod.py", "A = 2"), ns=(before.st_atime_ns, before.st_mtime_ns))
    (laptop.root / "was/file").unlink()
    (laptop.root / "was").rmdir()
    laptop.write("was", "#!/bin/sh\npython -Bc 'import mod; print(mod.A)'; ls -d data").chmod(0o755)
    done = laptop.run("--", "./was")
    assert done.stdout == "2\n" and "No such file" in done.stderr


def test_results_come_back_and_no_edit_here_is_lost(laptop):
    laptop.write(".gitignore", "*.pt\n")
    for path in ("same.txt", "edited.txt", "deleted.txt"):
        laptop.write(path, "sent")
    laptop.write("mine.pt", "never sent")
    source = f"""if 1:
        import os
        print(flush=True); input()
        for path in ["same.txt", "edited.txt", "mine.pt", "new.pt", *{ODD!r}]:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            open(path, "w").write("run")
        os.remove("deleted.txt"); os.symlink("new.pt", "last.pt"); os.symlink("/etc", "out")
        for folder in (".git/hooks", "env/lib"):
            os.makedirs(folder); open(folder + "/x", "w")
        open("env/pyvenv.cfg", "w")
    """
    process = laptop.spawn(laptop.command("--", "python", "-c", source), errors="replace")
    process.stdout.readline()
    laptop.write("edited.txt", "edited")
    errors = process.communicate("\n", timeout=rig.PATIENCE)[1]
    (name,) = (run["name"] for run in laptop.listed())
    expected = dict.fromkeys(["same.txt", "new.pt", "last.pt", *ODD], "run")
    expected |= {"edited.txt": "edited", "mine.pt": "never sent", "deleted.txt": "sent"}
    expected |= {f"edited.{name}.txt": "run", f"mine.{name}.pt": "run", ".gitignore": "*.pt\n"}
    found = (path for path in laptop.root.rglob("*") if not path.is_dir() or path.is_symlink())
    assert {str(path.relative_to(laptop.root)): path.read_text() for path in found} == expected
    assert (
        process.returncode == 0 and f"edited.{name}.txt" in errors and "out: it is a link" in errors
    )
    assert "Fetched" not in laptop.runs("fetch", name).stderr


def test_a_later_run_finds_checkpoints_and_large_ones_stay_until_asked_for(laptop):
    laptop.write(".gitignore", "ckpt/\n")
    laptop.write(
        "train.py",
        """
        import os
        os.makedirs("ckpt", exist_ok=True)
        step = int(open("ckpt/step").read()) + 1 if os.path.exists("ckpt/step") else 1
        open("ckpt/step", "w").write(str(step))
        print(step, os.path.exists("ckpt/big"))
        if step == 1:
            open("ckpt/big", "w").truncate(501 << 20)
        """,
    )
    first = laptop.run("train.py")
    assert first.stdout == "1 False\n" and "501 MiB  ckpt/big" in first.stderr
    assert os.listdir(laptop.root / "ckpt") == ["step"]
    laptop.await_end(second := laptop.detach("train.py"))
    assert rig.output_of(laptop.run("train.py")) == "3 True"
    assert os.listdir(laptop.root / "ckpt") == ["step"] and laptop.read("ckpt/step") == "3"
    assert rig.output_of(laptop.run("--fresh", "train.py")) == "1 False"
    rig.output_of(laptop.runs("fetch", second))
    assert sorted(path.read_text() for path in (laptop.root / "ckpt").iterdir()) == ["1", "2"]
    name = laptop.listed()[0]["name"]
    assert "never fetched" in laptop.runs("remove", name, input="n\n").stderr
    rig.output_of(laptop.runs("fetch", name, "ckpt/big"))
    assert (laptop.root / "ckpt/big").stat().st_size == 501 << 20
    (laptop.root / "ckpt/big").unlink()


def test_a_file_that_an_unfetched_run_changed_is_not_set_back(laptop):
    laptop.write("count", "0")
    add = ("--", "sh", "-c", "echo $(($(cat count) + 1)) >count; cat count")
    laptop.await_end(laptop.detach(*add))
    done = laptop.run(*add)
    assert done.stdout == laptop.read("count") == "2\n" and "as earlier runs left" in done.stderr
    laptop.write("count", "0")
    assert rig.output_of(laptop.run(*add)) == "1"


def test_what_is_written_beside_the_project_is_named_and_not_removed_unasked(laptop):
    done = laptop.run("--", "sh", "-c", "echo >../results")
    assert "outside the project" in done.stderr and "/0/results" in done.stderr
    assert "/0/results" in laptop.runs("remove", laptop.listed()[0]["name"]).stderr
    assert len(laptop.listed()) == 1


def test_two_runs_at_once_keep_their_own_code_and_results(laptop, tmp_path):
    gate = tmp_path / "gate"
    wait = f"while [ ! -e {gate} ]; do sleep 0.05; done; cat value earlier >result"
    laptop.write(".gitignore", "earlier\n")
    rig.output_of(laptop.run("--", "sh", "-c", "echo >earlier"))
    names = []
    for value in ("one", "two"):
        laptop.write("value", value)
        names.append(laptop.detach("--", "sh", "-c", wait))
    gate.touch()
    for name, value in zip(names, ("one\n", "two\n"), strict=True):
        rig.output_of(laptop.runs("attach", name))
        assert laptop.read("result") == value
    assert laptop.read(f"result.{names[0]}") == "one\n" and laptop.read("value") == "two"
