import os
import sys
from pathlib import Path

import pytest

import network
import rig
from outboard.errors import BadSetting
from outboard.schedulers import queue, sites
from outboard.schedulers.checking import check_script
from outboard.schedulers.reading import read_script
from outboard.units import parse_duration

SLURM = (
    "#!/bin/bash -l\n#SBATCH -N 2 --gres=gpu:a100:4\n#SBATCH --ntasks-per-node 4\nmodule load "
    "cuda\nsource v/bin/activate\nsrun python train.py -n 3\n"
)
PBS = (
    "#!/bin/bash -l\n#PBS -A P1\n#PBS -l "
    "select=2:ncpus=64:mpiprocs=4:ngpus=4,walltime=12:00:00\nconda activate e\nN=8\nmpiexec -n $N "
    "\\\n  python train.py\n"
)


def job(*arguments, **how):
    return rig.run([*rig.OUTBOARD, "job", *arguments], **how)


def program(folder, name, lines):
    (folder / name).write_text(f"#!/bin/sh\n{lines}\n")
    (folder / name).chmod(0o755)


@pytest.mark.parametrize(
    ("text", "old", "new", "expected"),
    [
        (SLURM, "", "", []),
        (PBS, "", "", []),
        (SLURM, "\n", "\r\n", [("crlf", 1)]),
        (SLURM, "#!", "\ufeff#!", [("no-shebang", 1)]),
        (SLURM, " -l", "", [("module-not-set-up", 4)]),
        (
            SLURM,
            " -l\n#SBATCH -N",
            "\n. /etc/profile.d/modules.sh\n#SBATCH -N",
            [("late-directive", 3), ("late-directive", 4)],
        ),
        (SLURM, "source", "# source", [("no-environment", 6)]),
        (SLURM, "source v/bin/activate\nsrun ", "srun v/bin/", []),
        (SLURM, "node 4", "node 2", [("ranks-and-gpus", 6)]),
        (SLURM, "srun python", "srun torchrun --nproc_per_node=4", [("ranks-and-gpus", 6)]),
        (SLURM, "srun python", "srun --ntasks-per-node=1 torchrun --nproc_per_node=4", []),
        (SLURM, "srun python", "python", [("no-launcher", 6)]),
        (SLURM, "--gres=gpu:a100:4", "--gpus-per-task=1", [("gpus-per-task", 2)]),
        (PBS, "N=8", "N=4", [("ranks-and-gpus", 6)]),
        (PBS, "N=8", "N=$(wc -l < $PBS_NODEFILE)", []),
        (PBS, "bash -l", "bash", [("conda-not-set-up", 4)]),
        (PBS, "12:00", "13:00", [("site-limit", None)]),
        (PBS, "-A P1", "–A P1", [("site-limit", None), ("typographic-dash", 2)]),
    ],
)
def test_each_mistake_is_found_at_its_line(tmp_path, text, old, new, expected):
    (tmp_path / "job").write_bytes(text.replace(old, new).encode())
    found = check_script(read_script(tmp_path / "job"), sites.load("derecho"))
    assert [(mistake.id, mistake.line) for mistake in found] == expected


@pytest.mark.parametrize("site", ["derecho", "pbs", "slurm"])
def test_a_written_script_passes_shellcheck_and_our_own_check(tmp_path, site):
    file = tmp_path / "job.sh"
    flags = [
        "--site",
        site,
        "--account",
        "P1",
        "--nodes",
        2,
        "--conda",
        "my env",
        "--module",
        "a;b",
    ]
    rig.output_of(job("new", *flags, "-o", file, "--", "a`b`.py", "$HOME", "it's"))
    assert job("check", "--site", site, file).returncode == 0
    rig.output_of(rig.run([Path(sys.executable).with_name("shellcheck"), file]))
    assert job("new", *flags, "-o", file, "a.py").returncode == 1


@pytest.mark.slow
def test_a_pbs_script_runs_with_a_real_mpiexec(node, tmp_path):
    network.needs("mpiexec.mpich")
    (tmp_path / "nodes").write_text("localhost\n127.0.0.2\n")
    (tmp_path / "a b.py").write_text(
        "import outboard, os; os.write(1, b'%r\\n' % (outboard.init_distributed('gloo'),))"
    )
    program(tmp_path, "mpiexec", 'exec mpiexec.mpich -launcher fork "$@"')
    (tmp_path / "lab.toml").write_text(
        f'version = 1\nscheduler = "pbs"\nsetup = ["PATH={tmp_path}:$PATH"]'
    )
    rig.output_of(
        job("new", "--site", "lab.toml", "--nodes", 2, "-o", "job.sh", "a b.py", cwd=tmp_path)
    )
    done = node.run(
        "bash",
        tmp_path / "job.sh",
        PBS_JOBID="7.pbs",
        PBS_NODEFILE=tmp_path / "nodes",
        CUDA_VISIBLE_DEVICES="",
    )
    assert sorted(rig.output_of(done).splitlines()[-2:]) == ["(0, 2, 0)", "(1, 2, 0)"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--site", "derecho"], "needs an account"),
        (["--site", "derecho", "--account", "P", "--time", "13h"], "allows 12 hours"),
        (["--site", "slurm", "--account", "P\n#SBATCH -x"], "cannot stand in a directive"),
        (["--site", "slurm", "--time", "4:00"], "90m, 4h"),
        (["--site", "nosuch"], "one of derecho"),
    ],
)
def test_a_request_that_cannot_be_is_refused(flags, words):
    done = job("new", *flags, "a.py")
    assert done.returncode == 1 and words in done.stderr and not done.stdout


def test_durations():
    assert list(map(parse_duration, ("90m", "1.5h", "1h 30m", "01:30:00", "1-00:00:00"))) == [
        *[5400] * 4,
        86400,
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version = 2\nnew = 1", "format version 2"),
        ('version = 1\nscheduler = "pbs"\nqeue = "a"', "unknown field `qeue`"),
        ("x" * 70_000, "over 64 kB"),
    ],
    ids=["newer", "typo", "large"],
)
def test_a_profile_that_cannot_be_read_says_why(tmp_path, text, words):
    (tmp_path / "site.toml").write_text(text)
    with pytest.raises(BadSetting, match=words):
        sites.load(str(tmp_path / "site.toml"))


@pytest.mark.parametrize(
    ("name", "output", "meaning"),
    [
        (
            "qstat",
            "Job Id: 7\n    job_state = Q\n    comment = Can Never Run: Insufficient amount",
            "never start",
        ),
        (
            "qstat",
            "Job Id: 7\n    job_state = Q\n    comment = Not Running: Insuffici\n\tent amount of "
            "resource: ngpus",
            "come free",
        ),
        ("qstat", "Job Id: 7\n    job_state = H\n    depend = afterok:6", "depends on"),
        ("qstat", "Job Id: 7\n    job_state = R", "not waiting"),
        ("squeue", "PENDING|Priority|N/A", "ahead of it"),
        ("squeue", "PENDING|QOSMaxGRESPerUser|N/A", "already run as much"),
        ("squeue", "PENDING|QOSMaxWallDurationPerJobLimit|N/A", "never start"),
        ("squeue", "PENDING|ReqNodeNotAvail, Reserved for maintenance|N/A", "maintenance"),
        ("squeue", "PENDING|Eclipse|N/A", "says: Eclipse"),
    ],
)
def test_why_a_job_waits(tmp_path, monkeypatch, name, output, meaning):
    program(tmp_path, name, f"printf '%s\\n' '{output}'")
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    assert meaning in queue.why("7").meaning
