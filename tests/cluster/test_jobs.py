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


@pytest.fixture(autouse=True)
def no_slurm(tmp_path_factory, monkeypatch):
    """Slurm's commands may be installed, and would look for a cluster."""
    (empty := tmp_path_factory.mktemp("slurm") / "slurm.conf").touch()
    monkeypatch.setenv("SLURM_CONF", os.fspath(empty))


def job(*arguments, **how):
    return rig.run([*rig.OUTBOARD, "job", *arguments], **how)


def program(folder, name, lines):
    (folder / name).write_text(f"#!/bin/sh\n{lines}\n")
    (folder / name).chmod(0o755)


PACKED = (
    "#!/bin/sh\n#PBS -A P1 -l select=4:ngpus=1 -l place=pack\n. e\n"
    "torchrun --standalone --nproc_per_node 4 a.py\n"
)
TORCHRUN = "srun --ntasks-per-node=1 torchrun --nproc_per_node=4"
RUN, EARLY = "srun python train.py -n 3", ["rank-expanded-early 6"]


@pytest.mark.parametrize(
    ("text", "old", "new", "expected"),
    [
        (SLURM, "", "", []),
        (PBS, "", "", []),
        (SLURM, "\n", "\r\n", ["crlf 1"]),
        (SLURM, "#!", "\ufeff#!", ["no-shebang 1"]),
        (SLURM, " -l", "", []),
        (SLURM, " -l", "\n#SBATCH --export=NONE", ["note module-not-set-up 5"]),
        (SLURM, "node 4\n", "node 4\nset -e\n#SBATCH -t 5\n", ["late-directive 5"]),
        (SLURM, RUN, f"cat <<'END' >b.sh\n#SBATCH -N 9\nEND\n{RUN}", []),
        (SLURM, "module load cuda\nsource", "#\n#", ["note no-environment 6"]),
        (SLURM, "module load cuda\nsource v/bin/activate", ". ./setup.sh", []),
        (SLURM, "module load cuda\nsource v/bin/activate\nsrun ", "srun v/bin/", []),
        (SLURM, "node 4", "node 2", ["note ranks-and-gpus 6"]),
        (SLURM, "node 4", "node 1", []),
        (SLURM, "srun python", "srun torchrun --nproc_per_node=4", ["ranks-and-gpus 6"]),
        (SLURM, "srun python", TORCHRUN, []),
        (SLURM, "srun python", "python", ["no-launcher 6"]),
        (SLURM, "srun python", "on-all-nodes.sh python", ["note no-launcher 6"]),
        (SLURM, "srun python", "$LAUNCHER python", ["note no-launcher 6"]),
        (SLURM, "--gres=gpu:a100:4", "--gpus-per-task=1", ["note gpus-per-task 2"]),
        (SLURM, "srun python", "srun\xa0python", ["no-break-space 6"]),
        (SLURM, "-N 2", "-N\xa02", ["no-break-space 2"]),
        (SLURM, "-n 3", "–n 3", ["typographic-dash 6"]),
        (SLURM, "-n 3", "'a\xa0–b' # c\xa0–d", []),
        (SLURM, "srun python", f"{TORCHRUN} --node_rank $SLURM_NODEID", EARLY),
        (SLURM, RUN, 'srun bash -c "\nrun --machine_rank=${SLURM_PROCID} \\\n a.py"', EARLY),
        (SLURM, RUN, 'R=$SLURM_NODEID\nsrun run --node-rank "$R"', ["rank-expanded-early 7"]),
        (SLURM, RUN, 'C="run --node_rank $SLURM_NODEID"\nsrun $C', ["rank-expanded-early 7"]),
        (SLURM, RUN, 'C="run --node_rank \\$SLURM_NODEID"\nsrun bash -c "$C"', []),
        (SLURM, RUN, "srun bash -c '\nrun --node_rank $SLURM_NODEID'", []),
        (SLURM, "srun python", f"{TORCHRUN} --rdzv_backend c10d --node_rank $SLURM_NODEID", []),
        (PBS, "N=8", "N=4", ["note ranks-and-gpus 6"]),
        (PBS, "N=8", "N=$(wc -l < $PBS_NODEFILE)", []),
        (PACKED, "", "", []),
        (PACKED, "pack", "scatter", ["note no-launcher 4"]),
        (PBS, "bash -l", "bash", ["note conda-not-set-up 4"]),
        (PBS, "12:00", "13:00", ["site-limit None"]),
        (PBS, "-A P1", "–A P1", ["site-limit None", "typographic-dash 2"]),
    ],
)
def test_each_mistake_is_found_at_its_line_and_a_doubt_is_a_note(
    tmp_path, text, old, new, expected
):
    assert old in text
    (tmp_path / "job").write_bytes(text.replace(old, new).encode())
    review = check_script(read_script(tmp_path / "job"), sites.load("derecho"))
    found = [f"{each.id} {each.line}" for each in review.mistakes]
    assert found + [f"note {each.id} {each.line}" for each in review.notes] == expected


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
        *("--ram=8G", "--cpus=2", "--gpu-type=a100", "--requeue=2"),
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
        (["--site", "slurm", "--array", "1-3;x"], "not an array's range"),
        (["--site", "slurm", "--directive", "-x\nrm"], "not a directive"),
        (["--site", "pbs", "--qos", "high"], "PBS has no QOS"),
        (["--site", "nosuch"], "one of derecho"),
    ],
)
def test_a_request_that_cannot_be_is_refused(flags, words):
    done = job("new", *flags, "a.py")
    assert done.returncode == 1 and words in done.stderr and not done.stdout


def test_pbs_chunks_are_scattered_and_get_their_share_of_a_node(tmp_path):
    program(tmp_path, "qstat", "printf 'Queue: gpu\\n    resources_max.walltime = 02:00:00\\n'")
    resources = "     resources_available"
    program(tmp_path, "pbsnodes", f"printf 'a\\n{resources}.ncpus = 48\\n{resources}.ngpus = 4\\n'")
    flags = ["--gpus-per-node=2", "--queue=gpu", "--time=3h", "--array=0-9", "--ram=1G"]
    rig.output_of(job("new", *flags, "-o", "job.sh", "a.py", cwd=tmp_path, PATH=tmp_path))
    lines = {"-l select=1:ncpus=24:mpiprocs=2:ngpus=2:mem=1024mb", "-l place=scatter", "-J 0-9"}
    assert {f"#PBS {line}" for line in lines} < set((tmp_path / "job.sh").read_text().splitlines())
    assert "allows 2 hours, not 3" in job("check", tmp_path / "job.sh", PATH=tmp_path).stdout


@pytest.mark.slow
def test_a_pbs_job_warns_its_ranks_by_its_own_clock_and_submits_itself(node, tmp_path):
    network.needs("mpiexec.mpich")
    (tmp_path / "nodes").write_text("localhost\n127.0.0.2\n")
    program(tmp_path, "mpiexec", 'exec mpiexec.mpich -launcher fork "$@"')
    program(tmp_path, "qsub", 'echo "$@"')
    program(tmp_path, "python", f'[ "$1" = -c ] || exec {sys.executable} "$@"')
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/activate").write_text(f"PATH={tmp_path}:$PATH")
    saving = "import signal as s; s.pthread_sigmask(0, [10]); s.sigwait([10]); print('saved')"
    flags = ["--site=pbs", "--nodes=2", "--time=24s", "--requeue=1", "--venv=.", "-o", "job.sh"]
    rig.output_of(job("new", *flags, "--", sys.executable, "-c", saving, cwd=tmp_path))
    variables = {"PBS_JOBID": "7.pbs", "PBS_NODEFILE": tmp_path / "nodes"}
    done = node.run("bash", tmp_path / "job.sh", **variables)
    again = f"-v OUTBOARD_RESTARTS=1 -W depend=afterany:7.pbs {tmp_path}/job.sh"
    assert rig.output_of(done).count("saved") == 2 and again in done.stderr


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
        ("squeue", "PENDING|AssocGrpCPUMinutesLimit|N/A", "too few hours"),
        ("squeue", "PENDING|QOSGrpCPUMinutesLimit|N/A", "too few hours"),
        ("squeue", "PENDING|AssocGrpGRESRunMinutes|N/A", "running jobs still have"),
        ("squeue", "PENDING|QOSMaxGRESPerNode|N/A", "never start"),
        (
            "qstat",
            "    job_state = Q\n    comment = Not Running: Job would conflict with reservation or "
            "top job",
            "higher priority",
        ),
        ("qstat", "    job_state = F\n    Exit_status = -29", "time limit"),
        ("squeue", "PENDING|Eclipse|N/A", "says: Eclipse"),
    ],
)
def test_why_a_job_waits(tmp_path, monkeypatch, name, output, meaning):
    program(tmp_path, name, f"printf '%s\\n' '{output}'")
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    assert meaning in queue.why("7").meaning
