from pathlib import Path

import pytest

import rig

HERE = Path(__file__).parent
START = """
import os, torch, rgpu
from custom_operations import *
x = torch.tensor([1.0, -2]).to("rgpu")
"""


@pytest.mark.slow
@pytest.mark.values
def test_imported_operations_run_on_the_server():
    source = """
x.requires_grad_()
for scale in (1.0, 2.0, 2.0):
    y = cube(x, scale)
y.sum().backward()
print(y.tolist(), x.grad.tolist())
x = x.detach()
print([positive(x + n).tolist() for n in (0, 0, 0, 5)], process(x).item() != os.getpid())
double_(x)
waits = rgpu.stats()["waits"]
cube(x, 2.0)
print(rgpu.stats()["waits"] - waits, x.tolist())
backend = rgpu.compile_backend(compiler="eager")
print(torch.compile(lambda x: (double_(x), cube(x, 1.0) + 1)[1], backend=backend)(x).tolist())
"""
    with rig.serving("--import", HERE / "custom_operations.py") as server:
        done = rig.python(START + source, RGPU_OPSERVER=server.address, PYTHONPATH=HERE)
    assert rig.output_of(done).splitlines() == [
        "[2.0, -16.0] [6.0, 24.0]",
        "[[1.0], [1.0], [1.0], [6.0, 3.0]] True",
        "0 [2.0, -4.0]",
        "[65.0, -511.0]",
    ]


@pytest.mark.slow
def test_an_operation_that_the_server_lacks_is_named_with_the_remedy():
    last_line = rig.python(START + "cube(x, 1.0).cpu()", PYTHONPATH=HERE).stderr.splitlines()[-1]
    assert "ours::cube" in last_line and "outboard serve --import MODULE" in last_line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "cause"), [("nowhere", "No module named 'nowhere'"), ("broken", "ZeroDivisionError")]
)
def test_a_module_that_cannot_be_imported_stops_the_server(tmp_path, module, cause):
    (tmp_path / "broken.py").write_text("1 / 0")
    command = [*rig.OUTBOARD, "serve", "--device", "cpu", "--port", "0", "--import", module]
    done = rig.run(command, cwd=tmp_path)
    assert done.returncode == 1 and f"--import {module} failed" in done.stderr
    assert cause in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("first", ["rgpu", "custom_operations"])
def test_an_operation_follows_its_autocast_rule_for_cuda(first):
    source = """
x = x.half() * 300
with torch.autocast("rgpu"):
    results = square(x), torch.ops.ours.twice(x)
print(*(result.dtype for result in (*results, square(x))), results[0].tolist())
"""
    with rig.serving("--import", HERE / "custom_operations.py") as server:
        source = f"import {first}{START}{source}"
        printed = rig.output_of(rig.python(source, RGPU_OPSERVER=server.address, PYTHONPATH=HERE))
    assert printed.startswith("torch.float32 torch.float32 torch.float16")
    assert printed.endswith("[90000.0, 360000.0]") or not rig.HAS_VALUES
