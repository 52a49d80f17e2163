"""The Python that a program gets on the host."""

import json
import os
import subprocess
import sys

import pytest

import indexes
import rig
from outboard.errors import CannotRun
from outboard.remote.target import Target
from outboard.runs import environment, packages

MAKE = ("--device", "cpu")
WINDOWS = "sys_platform == 'win32'"


def pylock(**versions):
    rows = (f'[[packages]]\nname = "{name}"\nversion = "{v}"\n' for name, v in versions.items())
    return 'lock-version = "1.0"\ncreated-by = "hand"\n' + "".join(rows)


@pytest.mark.slow
def test_an_environment_follows_the_lock_file_is_kept_and_names_what_it_lacks(alone, tmp_path):
    wheels = tmp_path / "wheels"
    indexes.wheel(wheels, "torch", "2.13.0", ["helper"], command="torchrun")
    for name, version in (("helper", "9"), ("alpha", "1"), ("alpha", "2"), ("beta", "1")):
        indexes.wheel(wheels, name, version)
    (tmp_path / "constraints").write_text("torch==1")
    others = f"PIP_USER=1 PIP_TARGET={tmp_path}/t PIP_CONSTRAINT={tmp_path}/constraints"
    alone.host.on_login(f"{indexes.only_from(wheels)}export {others} PYTHONHOME=/nowhere")
    alone.write("pylock.toml", pylock(torch="2.13.0", alpha="1", beta="1", absent="1", triton="3"))
    show = ("--", "sh", "-c", "torchrun helper; torchrun alpha; torchrun beta; torchrun absent")
    first = alone.run(*show, how=MAKE)
    assert first.stdout == "9\n1\n1\n" and "installed on 127.0.0.1: absent==1.\n" in first.stderr
    indexes.wheel(wheels, "absent", "1")
    assert rig.output_of(alone.run(*show, how=MAKE)) == "9\n1\n1\n1"
    again = alone.run(*show, how=MAKE)
    assert (again.returncode, again.stderr) == (0, "")
    for file in wheels.glob("[th]*"):  # What has not changed is not installed again.
        file.unlink()
    alone.write("pylock.toml", pylock(torch="2.13.0", alpha="2", absent="1"))
    assert alone.run(*show, how=MAKE).stdout == "9\n2\n1\n"
    alone.write("pylock.toml", pylock(torch="2.13.0", alpha="1", beta="1", absent="1", triton="3"))
    assert alone.run(*show, how=MAKE).stdout == again.stdout
    rig.output_of(alone.host.deploy("--remove"))
    assert not [path for path in alone.host.home.rglob("*") if not path.is_dir()]


@pytest.mark.slow
@pytest.mark.skipif(not rig.IS_FULL, reason="it installs every package that the tests have")
def test_without_a_lock_file_it_has_the_laptops_packages(alone):
    alone.host.on_login(indexes.usual_pip())
    source = """if 1:
        import importlib.metadata, sys, torch
        print(torch.ones(2).sum(), *map(importlib.metadata.version, ("numpy", "pytest", "rich")))
        print(sys.prefix, file=sys.stderr)
    """
    done = alone.python(source, how=MAKE)
    assert rig.output_of(done) == rig.output_of(rig.python(source))
    assert "/environments/program-" in done.stderr and "cannot be installed" not in done.stderr


def install(site, name, version, origin=None, requires=(), **files):
    (folder := site / f"{name}-{version}.dist-info").mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    files |= {"METADATA": "\n".join(lines), "direct_url.json": origin and json.dumps(origin)}
    for file, text in files.items():
        if text:
            (folder / file).write_text(text)


def test_each_kind_of_installed_package(tmp_path, monkeypatch):
    site, root = tmp_path / "site", tmp_path / "my project"
    (root / "src").mkdir(parents=True)
    install(site, "torch", "2.13.0+cpu", requires=["triton; platform_machine == 'aarch64'"])
    install(site, "torchvision", "0.28.0+cpu")
    install(site, "nvidia_nccl_cu12", "2")
    install(site, "nvidia_ml_py", "13")
    install(
        site, "JAX", "0.10.2", requires=["arm>1; platform_machine == 'aarch64'", f"w; {WINDOWS}"]
    )
    git = {"url": "https://example.com/r", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    install(site, "forked", "1", git)
    install(site, "built", "2", {"url": "file:///croot/built", "dir_info": {}}, INSTALLER="conda\n")
    install(site, "other", "1", {"url": (tmp_path / "other").as_uri(), "dir_info": {}})
    points = {"entry_points.txt": "[console_scripts]\ntool = json.tool:main"}
    install(site, "own", "1", {"url": root.as_uri(), "dir_info": {"editable": True}}, **points)
    with monkeypatch.context() as patch:
        patch.setattr(packages, "_site_folders", lambda: [str(site)])
        patch.setattr("platform.machine", lambda: "x86_64")
        found = packages.find(root, ".", "aarch64")
    assert found.roots == ["src"] and [line.split()[0] for line in found.local] == ["other"]
    facts = {"driver": "550.54", "capabilities": [90], "machine": "aarch64"}
    torch = environment._choose_torch(Target("box"), facts, found)
    assert environment._wanted(facts, found, torch) == {
        "torch": ["torch==2.13.0+cu126"],
        "rooted": {"arm": "arm>1", "jax-cuda": "jax[cuda12]==0.10.2"},
        "pins": {
            "torchvision": "torchvision==0.28.0+cu126",
            "nvidia-ml-py": "nvidia-ml-py==13",
            "jax": "jax==0.10.2",
            "built": "built==2",
            "forked": "forked @ git+https://example.com/r@abc",
        },
    }
    (script := tmp_path / "tool").write_text(
        packages.script_for(sys.executable, found.commands["tool"])
    )
    assert rig.output_of(rig.run(["sh", script, "--compact"], input="[1, 2]")) == "[1,2]"


def test_the_lock_files_of_uv_and_poetry(tmp_path):
    for name, requires in (("alpha", ["beta", f"gamma; {WINDOWS}"]), ("beta", []), ("gamma", [])):
        indexes.wheel(tmp_path / "wheels", name, "1", requires)
    (tmp_path / "pyproject.toml").write_text(
        '[project]\nname = "p"\nversion = "1"\ndependencies = ["alpha"]\n'
        "[tool.uv]\npackage = true\n"
    )
    offline = ["--offline", "--no-index", "--no-cache", "-f", "wheels", "-p", sys.executable]
    subprocess.run([sys.executable, "-m", "uv", "lock", *offline], cwd=tmp_path, check=True)
    found = packages.find(tmp_path, "sub", "x86_64")
    assert (found.versions, found.roots) == ({"alpha": "1", "beta": "1"}, ["."])
    (tmp_path / "uv.lock").unlink()
    rows = ['name = "Alpha"', f'name = "gamma"\nmarkers = {json.dumps(WINDOWS)}']
    text = "".join(f'[[package]]\nversion = "1"\n{row}\n' for row in rows)
    (tmp_path / "poetry.lock").write_bytes(f"\ufeff{text}".replace("\n", "\r\n").encode())
    assert packages.find(tmp_path, ".", "x86_64").versions == {"alpha": "1"}
    (tmp_path / "poetry.lock").write_text("<<<<<<< HEAD")
    with pytest.raises(CannotRun, match=r"poetry\.lock cannot be used.*Lock again"):
        packages.find(tmp_path, ".", "x86_64")


@pytest.mark.slow
def test_a_host_with_only_python_3_10_and_no_ensurepip_gets_a_python(tmp_path, old_host):
    laptop, old = old_host
    indexes.wheel(wheels := tmp_path / "wheels", "alpha", "1")
    laptop.write("pylock.toml", pylock(alpha="1"))
    source = "import sys; print(*sys.version_info[:2], sys.executable)"
    profile = f"export PATH={old.parent}:/usr/bin:/bin\n{indexes.only_from(wheels)}"
    laptop.host.on_login(f"{profile}export UV_PYTHON_INSTALL_MIRROR={tmp_path.as_uri()}")
    as_it_is = laptop.python(f"{source}; open('made', 'w')", how=("--remote-python", old))
    assert rig.output_of(as_it_is) == f"3 10 {old}" and laptop.read("made") == ""
    assert "too old: Python 3.10" in laptop.host.deploy(*MAKE, "--remote-python", old).stderr
    done = laptop.python(source, how=MAKE)
    assert done.returncode == 1 and "uv could not get a Python" in done.stderr, done.stderr
    profile += indexes.python_mirror(tmp_path / "mirror")
    laptop.host.on_login(profile)
    made = rig.output_of(laptop.python(f"import alpha; {source}", how=MAKE))
    assert made.startswith("{} {} ".format(*sys.version_info)) and "/deploy/environments/" in made
    if rig.IS_FULL:
        laptop.host.on_login(profile.replace(indexes.only_from(wheels), indexes.usual_pip()))
        program = "import torch; print(torch.ones(2).cuda().sum().item())"
        command = laptop.host.run_command(*MAKE, "--", sys.executable, "-c", program)
        assert rig.output_of(rig.run(command, **laptop.variables)) == "2.0"
    rig.output_of(laptop.host.deploy("--remove"))
    assert not [path for path in laptop.host.home.rglob("*") if not path.is_dir()]
    if os.path.dirname(os.readlink(old)) != "/usr/bin":  # Now it has no Python at all.
        old.unlink()
        assert "nothing is deployed" in laptop.host.deploy("--status").stderr
        laptop.host.on_login(profile)
        assert rig.output_of(laptop.python(source, how=MAKE)).split()[:2] == made.split()[:2]
