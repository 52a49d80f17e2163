"""A program that follows the last release's manual keeps working."""

import os
import re
import sys
from pathlib import Path

import pytest

import released
import rig
from outboard import settings
from outboard.cli import main
from outboard.explain.causes import CAUSES
from released import names

TRAINING = """import torch
optimizer = torch.optim.SGD([weight := torch.ones(2, requires_grad=True)])
for _ in range(12):
    weight.sum().backward()
    optimizer.step()
"""


def test_commands_and_flags():
    has_version = rig.run([*rig.OUTBOARD, "--version"]).returncode == 0
    found = [*names.commands(main.load_command, main.COMMANDS), *["--version"] * has_version]
    released.assert_kept("command", found)
    released.assert_kept("script", names.scripts(rig.ROOT))


def test_python_names():
    source = "from released import names; print(*names.python_names(), sep='\\n')"
    printed = rig.output_of(rig.python(source, cwd=rig.ROOT / "tests"))
    released.assert_kept("python", printed.splitlines())


def test_cause_ids():
    released.assert_kept("cause", CAUSES)


def test_variables_are_all_in_the_settings_and_the_public_ones_in_the_manual():
    values = (*vars(settings).values(), *settings.ALLOCATOR)
    known = {each.name for each in values if isinstance(each, settings.Setting)}
    documented = set(names.documented_variables(rig.ROOT))
    released.assert_kept("variable", known & documented)
    public, _, _ = Path(settings.__file__).read_text().partition("# The rest are private")
    assert {name for name in known if f'"{name}"' in public} == documented
    sources = Path(settings.__file__).parent.rglob("*.[pch]*")
    text = "".join(path.read_text() for path in sources if path.suffix in (".py", ".c", ".cpp"))
    assert set(re.findall(r'"((?:RGPU|OUTBOARD)_[A-Z_0-9]+)"', text)) <= known


def test_a_name_may_go_only_with_its_upgrade_step():
    with pytest.raises(AssertionError, match="cause cuda-oom"):
        released.assert_kept("cause", set(CAUSES) - {"cuda-oom"})
    changelog = "- `cause a` is removed. Use `b`.\n- `cause b` is removed.\n- `cause c` is slow. So"
    assert released.removed_names(changelog) == {"cause a"}


@pytest.mark.slow
def test_json_of_diagnosis_and_jobs(machine, tmp_path):
    def check(command, *arguments, **variables):
        done = machine.run(*command.split(), "--json", *arguments, **variables)
        assert done.stdout, done.stderr
        released.json_of(command, done.stdout)

    machine.has(f"used=100\nproc pid={os.getpid()} mem=100")
    (script := tmp_path / "job.sh").write_text("#!/bin/bash\n#PBS -q a\ncd .\n#PBS -N b\n")
    (training := tmp_path / "train.py").write_text(TRAINING)
    for name, output in (("qsub", "7.pbs"), ("qstat", "    job_state = R")):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / name).chmod(0o755)
    log = rig.ROOT / "tests/data/logs/cuda-oom.log"
    check("explain", log)
    check("report", "--log", log)
    check("gpus")
    check("doctor", RGPU_OPSERVER=os.environ["RGPU_OPSERVER"])
    check(
        "profile", "--trace", tmp_path / "trace.json", "--steps", 2, "--", sys.executable, training
    )
    check("job check", script)
    check("job submit", "--force", script, PATH=tmp_path)
    check("job why", 7, PATH=tmp_path)


def test_the_json_of_every_command_is_checked_by_some_test():
    commands = {name.partition(":")[0] for name in released.NAMES if name.startswith("json ")}
    tests = "".join(path.read_text() for path in (rig.ROOT / "tests").rglob("test_*.py"))
    checked = re.findall(r'(?:released\.json_of|  check)\(\s*"([a-z ]+)"', tests)
    assert commands <= {f"json {command}" for command in checked}
