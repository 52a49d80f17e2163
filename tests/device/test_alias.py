"""Unchanged cuda programs under `outboard run`. One pytest runs the many small ones."""

import json
import os
import re
import shutil
import sys
import venv
from pathlib import Path

import pytest
import torch

import rig

HERE = Path(__file__).parent
PROBE = "import torch; print(torch.cuda.device_count(), torch.ones(1).cuda().device)"


@pytest.fixture
def run(server):
    def run(*arguments, **options):
        return rig.run([*rig.OUTBOARD, "run", "--server", server.address, *arguments], **options)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "flags"),
    [
        ("one_gpu", []),
        ("answers", []),
        pytest.param("two_gpus", ["--gpus", "2"], marks=pytest.mark.two_devices),
    ],
)
def test_a_suite_written_for_cuda_passes(run, tmp_path, suite, flags):
    shutil.copy(HERE / "cuda_suites" / f"{suite}.py", tmp_path)
    shutil.copy(rig.ROOT / "tests/data/saved-on-cuda.pt", tmp_path)
    done = run(
        *flags,
        "--",
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        f"{suite}.py",
        cwd=tmp_path,
        PYTHONPATH=HERE.parent,
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def test_a_jupyter_kernel_has_the_alias(run):
    source = f"""if True:
        from jupyter_client.manager import start_new_kernel
        manager, client = start_new_kernel(startup_timeout=120)
        client.execute_interactive({PROBE!r}, timeout=120)
        manager.shutdown_kernel()
    """
    assert rig.output_of(run("--", sys.executable, "-c", source)) == "1 cuda:0"


def test_a_program_sees_the_name_that_it_uses(run, tmp_path):
    source = """if True:
        import rgpu, torch
        x = torch.ones(1, device="rgpu")
        for _ in range(2):
            torch.save(x, "x.pt")
            tags = []
            torch.load("x.pt", map_location=lambda storage, tag: tags.append(tag) or storage)
            print(x.device, x.is_cuda, *tags, x.to("cuda") is x)
    """
    lines = rig.output_of(run("--", sys.executable, "-c", source, cwd=tmp_path)).splitlines()
    assert lines == ["rgpu:0 False rgpu:0 True", "cuda:0 True cuda:0 True"]


def test_the_alias_can_be_turned_off_even_inside_another_run(run, server):
    source = "import torch; print(torch.cuda.is_available(), hasattr(torch, 'rgpu'))"
    inner = [*rig.OUTBOARD, "run", "--server", server.address, "--no-cuda-alias"]
    done = run("--", *inner, "--", sys.executable, "-c", source)
    assert rig.output_of(done) == f"{rig.has_gpu() or rig.DEVICE == 'stand-in'} False"


def test_more_gpus_than_the_server_has_are_refused(run, server):
    count, before = rig.device_count(), server.log()
    done = run("--gpus", count + 1, "--", sys.executable, "-c", PROBE)
    assert done.returncode == 1 and f"{count + 1}, and the server offers {count}" in done.stderr
    number = re.findall(r"session (\w+) opened", server.log().removeprefix(before))[-1]
    rig.wait_until(lambda: f"session {number} ended" in server.log(), 20)


@pytest.mark.slow
def test_a_local_test_server_has_the_gpus_that_are_asked_for():
    source = "import torch; print(torch.ones(1).cuda(2).device)"
    command = [*rig.OUTBOARD, "run", "--local", "--device", "cpu", "--gpus", "3"]
    assert rig.output_of(rig.run([*command, "--", sys.executable, "-c", source])) == "cuda:2"


def test_the_users_own_path_and_sitecustomize_still_count_and_torch_is_not_imported(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 7")
    source = (
        "import sys, json, sitecustomize as s; print(json.dumps([s.MARK, 'torch' in sys.modules]))"
    )
    done = run("--", sys.executable, "-c", source, PYTHONPATH=tmp_path)
    assert json.loads(rig.output_of(done)) == [7, False]


def test_a_python_without_outboard_says_that_cuda_is_not_the_remote_gpu(run, tmp_path):
    venv.create(tmp_path / "other")
    os.symlink(Path(torch.__file__).parent, tmp_path / "torch")
    done = run("--", tmp_path / "other/bin/python", "-c", "pass", PYTHONPATH=tmp_path)
    assert done.returncode == 0 and "has torch but not outboard" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "count"), [([], "True"), (["-E"], "False"), (["-I"], "False")])
def test_the_alias_survives_a_new_pythonpath(run, flags, count):
    source = "import torch; print(hasattr(torch, 'rgpu'))"
    done = run("--", "env", "PYTHONPATH=.", sys.executable, *flags, "-c", source)
    assert rig.output_of(done) == count


@pytest.mark.slow
@pytest.mark.two_devices
@pytest.mark.parametrize(
    ("inherited", "mask", "count", "is_refused"),
    [
        ("1", None, 2, False),
        ("1", "1", 1, False),
        (None, " 1, 0,", 2, False),
        (None, "0,7,1", 1, False),
        (None, "", 2, True),
        (None, "5", 2, True),
    ],
)
def test_a_mask_that_the_program_sets_picks_its_gpus(run, inherited, mask, count, is_refused):
    source = f"""if True:
        import os, torch
        assert torch.cuda.device_count() == 2
        if {mask!r} is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = {mask!r}
        count = torch.cuda.device_count()
        print(count, torch.ones(1).cuda(count - 1).device, torch.rgpu.device_count())
    """
    done = run("--gpus", 2, "--", sys.executable, "-c", source, CUDA_VISIBLE_DEVICES=inherited)
    assert rig.output_of(done) == f"{count} cuda:{count - 1} {count}"
    assert done.stderr.count("CUDA_VISIBLE_DEVICES") == is_refused


@pytest.mark.slow
def test_what_cannot_work_on_the_device_names_the_way_out(run):
    source = """if 1:
        import sys, torch
        x = torch.ones(2).cuda()
        for line in sys.argv[1:]:
            try:
                eval(line)
            except Exception:
                sys.excepthook(*sys.exc_info())
            print("=====", file=sys.stderr)
    """
    lacking = ["torch.cuda.MemPool()", "torch.nested.nested_tensor([x])", "torch.from_dlpack(x)"]
    done = run("--", sys.executable, "-c", source, *lacking, "x.view(3)")
    reports = done.stderr.split("=====")[:-1]
    assert ["--on-host" in report for report in reports] == [True] * 3 + [False], done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "is_named"),
    [
        ("ctypes.string_at(torch.ones(2).cuda().data_ptr(), 8)", True),
        ("torch._check(False, lambda: 'q must be on CUDA')", True),
        ("ctypes.string_at(8, 8)", False),
    ],
    ids=["reads its pointer", "checks its device", "crashes with no device"],
)
def test_a_native_extension_that_meets_the_device_is_explained(run, line, is_named):
    done = run("--", sys.executable, "-c", f"import ctypes, torch; {line}")
    assert done.returncode != 0 and ("--on-host" in done.stderr) == is_named, done.stderr
