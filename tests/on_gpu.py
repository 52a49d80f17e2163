"""`make test-gpu`: the device suite on a real GPU, then the benchmark's GPU rows, in one report.

It needs no network, and installs nothing into this Python. What that lacks comes from the wheels
that `make wheels` fetched elsewhere. A part that fails or lacks something does not end the rest.
"""

import argparse
import os
import re
import signal
import site
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PART_SECONDS = 570
SHOWN_FAILURES = 12
NEEDED = (
    "torch",
    "numpy",
    "detect_secrets",
    "filelock",
    "re2",
    "msgspec",
    "pynvml",
    "platformdirs",
    "psutil",
    "packaging",
    "webencodings",
    "xxhash",
    "zstandard",
    "elftools",
    "rich",
    "typer",
)
CUDA_TESTS = [
    f"tests/device/test_{name}.py"
    for name in ("cuda_server", "cuda_routes", "captures", "compiled_captures")
]
OPERATIONS = "tests/device/test_operations.py"


class Part(NamedTuple):
    arguments: list
    modules: tuple = ()  # Those that it needs, beyond outboard's own.


def tests(*arguments, modules=()):
    return Part(
        ["-m", "pytest", "-q", "--tb=short", *arguments], ("pytest", "hypothesis", *modules)
    )


def rows(*names, modules=()):
    return Part(
        ["benchmarks/run.py", "--device", "cuda", "--rounds", "7", "--only", *names], modules
    )


PARTS = {
    "cuda": tests(*CUDA_TESTS, "tests/examples"),
    "device": tests("tests/device", *(f"--ignore={path}" for path in (*CUDA_TESTS, OPERATIONS))),
    "operations": tests(OPERATIONS, modules=("expecttest",)),
    "tools": tests("-m", "gpu", "tests/cluster", "tests/diagnose", "tests/gpus"),
    "shim": tests("-m", "gpu", "tests/shim", modules=("cuda.bindings",)),
    "shim-programs": tests("tests/shim/test_real_programs.py", modules=("gguf",)),
    "host": Part(["benchmarks/host.py", "--device", "cuda"]),
    "parking": Part(["benchmarks/parking.py", "--device", "cuda", "--rounds", "3"]),
    "steps": rows(
        "tiny-gpt-item",
        "heads-large",
        "heads-small",
        "fused-large",
        "fused-small",
        "fused-item",
        "resnet18",
        "bf16",
        "transfers",
    ),
    "compiled": rows("tiny-compiled", "fused-compiled", modules=("triton",)),
    "generate": rows("generate", modules=("transformers",)),
}


def make_python(folder, wheels):
    """Return a Python that sees this one's packages, then the wheels', and the checkout."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/python*/site-packages")
    added = folder / "wheels"
    if found := sorted(wheels.glob("*.whl")):
        install = ["install", "--quiet", "--no-index", "--no-deps", "--target", added, *found]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    places = [ROOT / "src", *site.getsitepackages(), site.getusersitepackages(), added]
    (packages / "outboard.pth").write_text("".join(f"{place}\n" for place in places))
    return folder / "bin/python"


def absent(python, modules):
    source = "import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))"
    return [
        m
        for m in modules
        if subprocess.run([python, "-c", source, m], capture_output=True).returncode
    ]


def run(python, arguments, device, log):
    """Return the exit code, or None if it took too long."""
    variables = os.environ | {"TEST_DEVICE": device, "PYTHONUNBUFFERED": "1"}
    if device == "stand-in" and arguments[0] != "-m":
        arguments = ["tests/stand_in", python, *arguments]
    with log.open("w") as output:
        process = subprocess.Popen(
            [python, *arguments],
            cwd=ROOT,
            env=variables,
            stdout=output,
            stderr=output,
            process_group=0,
        )
        try:
            return process.wait(PART_SECONDS)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def digest(log):
    """Keep a benchmark's tables, and pytest's failures and count."""
    lines = log.read_text(errors="replace").splitlines()
    failures = [f"- {line[:200]}" for line in lines if line.startswith(("FAILED", "ERROR"))]
    tables = [line for line in lines if line.startswith("|")]
    tables = re.sub(r"(?m)^(.*\n\|---)", r"\n\1", "\n".join(tables)).splitlines()
    return [*tables, *failures[:SHOWN_FAILURES], "", *([] if tables else lines[-1:])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"the default is all: {' '.join(PARTS)}")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels")
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu/report.md")
    parser.add_argument("--device", choices=["cuda", "stand-in"], default="cuda")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from: {' '.join(PARTS)}")
    options.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        python = make_python(Path(folder), options.wheels)
        if lacking := absent(python, NEEDED):
            sys.exit(
                f"{sys.executable} lacks {', '.join(lacking)}. Run `make wheels` on a machine with "
                f"a network, and copy its folder to {options.wheels}."
            )
        about = "import torch; print(f'{torch.cuda.get_device_name()}, torch {torch.__version__}')"
        log = options.report.with_name("machine.log")
        if run(python, ["-c", about], options.device, log) != 0:
            sys.exit(
                f"{sys.executable} finds no CUDA GPU. Run `outboard doctor`.\n{digest(log)[-1]}"
            )
        report, has_failed = [f"# {digest(log)[-1]}"], False
        subprocess.run([python, "-c", "import rgpu"], check=True)  # Builds the core.
        for name in options.parts or PARTS:
            log, started = options.report.with_name(f"{name}.log"), time.monotonic()
            if lacking := absent(python, PARTS[name].modules):
                lines = [f"## {name}: skipped, for want of {', '.join(lacking)}"]
            else:
                code = run(python, PARTS[name].arguments, options.device, log)
                result = {0: "passed", None: "FAILED to end"}.get(code, "FAILED")
                lines = [f"## {name}: {result} in {time.monotonic() - started:.0f} s", *digest(log)]
                has_failed |= code != 0
            print(*lines, sep="\n", flush=True)
            report += ["", *lines]
            options.report.write_text("\n".join(report).rstrip() + "\n")
    print(f"The report is {options.report}. Each part's whole output is beside it.")
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
