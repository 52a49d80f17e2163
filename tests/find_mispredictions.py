"""Add to `server/backends/mispredicted.py` what the operator database shows on TEST_DEVICE.

Entries that other releases of torch have shown are kept. To start afresh, empty its tables.
"""

import contextlib
import importlib
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import operator_database
import rgpu
import rig
from outboard.device import session
from outboard.device.core import core
from outboard.device.session import corrections, expected_failures
from outboard.server.backends import mispredicted
from outboard.server.operations import catalog
from outboard.wire import plans

HEAD = '''"""Where PyTorch's operator database shows a device to differ from what is expected.

CPU and CUDA have the operations whose results are not as predicted, and for which inputs, for
device/session/corrections.py. LACKING_ON_CUDA has the dtypes that only a CPU takes, for
device/session/expected_failures.py. `make mispredicted` writes this file.
"""

'''


DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
)
LACKS_A_KERNEL = re.compile("not implemented for|[Oo]nly support|not support|Could not run")


def _essence(part, with_strides):
    if isinstance(part, plans.Tensors):
        return [_essence(item, with_strides) for item in part.items]
    if not isinstance(part, plans.Layout) or not part.span:
        return part and None  # The server gives an empty tensor where a kernel gave none.
    pairs = zip(part.sizes, part.strides, strict=True)
    return part.dtype, part.sizes, [step for n, step in pairs if n > 1 and with_strides]


class Audit:
    """Takes the place of a session's corrections, so that every prediction meets the truth."""

    def __init__(self):
        self.wrong = {}  # By operation: the conditions that each mispredicted call met.

    def are_needed(self, call):
        return True

    def apply(self, call, predicted):
        return None

    def learn(self, call, predicted, real):
        # The core gives a structured operation CUDA's strides. A CPU's are repaired by a copy.
        with_strides = rig.NATIVE == "cuda" or not catalog.is_structured(call.name)
        for ours, theirs in zip(predicted[: call.first_auxiliary], real, strict=False):
            are_empty = all(isinstance(p, plans.Layout) and not p.span for p in (ours, theirs))
            if _essence(ours, with_strides) != _essence(theirs, with_strides) or (
                are_empty and (ours.dtype, ours.sizes) != (theirs.dtype, theirs.sizes)
            ):
                met = frozenset(corrections.conditions_met(call.arguments))
                self.wrong.setdefault(plans.base_name_of(call.name), set()).add(met)


class Refusals:
    """Replaces a session's expected failures, and notes what failed although the CPU allowed it."""

    def __init__(self):
        self.allowed = {}  # In this sample, by the operation's full name.
        self.refused, self.taken = set(), set()  # Each has base names with first dtypes.

    def suspect(self, call, cpu_error):
        layouts = list(plans.layouts_in(call.arguments))
        is_allowed = not cpu_error or expected_failures._ONLY_THE_CPU_LACKS.search(cpu_error)
        if is_allowed and layouts and all(layout.numel for layout in layouts):
            dtype = plans.DTYPE_NAMES[layouts[0].dtype]
            self.allowed[call.name] = plans.base_name_of(call.name), dtype

    def try_every_dtype(self, op):
        for dtype in DTYPES:
            variant = operator_database.Variant(dtype, "inference")
            for sample in operator_database.samples(op, variant):
                self.allowed.clear()
                core.forget_plans()
                with contextlib.suppress(Exception):
                    self.note_failure(operator_database.prepare(op, sample, variant, "rgpu"))

    def note_failure(self, run):
        try:
            run()
            torch.rgpu.synchronize()
            self.taken.update(self.allowed.values())
        except rgpu.RemoteError as error:
            if LACKS_A_KERNEL.search(error.remote_message) and (call := self.allowed.get(error.op)):
                self.refused.add(call)


def fewest_conditions(calls):
    """Return conditions of which each call meets one, and as few other calls as can be."""
    choices = ({"permuted"}, {"half"}, {"half", "permuted"}, {"always"})
    return next(choice for choice in choices if all(choice & met for met in calls))


def main():
    audit, refusals = Audit(), Refusals()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(rig.device_variables(Path(folder)), RGPU_TOKEN=rig.TOKEN)
        with rig.serving() as server:
            os.environ["RGPU_OPSERVER"] = server.address
            session.current().corrections = audit
            for name in operator_database.OPERATIONS:
                operator_database.outcomes(name, "rgpu")
            rgpu.reset()
            session.current().expected_failures = refusals
            with warnings.catch_warnings(action="ignore"), rig.reading_zeros():
                for op in operator_database.OPERATIONS.values() if rig.NATIVE == "cuda" else ():
                    refusals.try_every_dtype(op)
            rgpu.reset()
    importlib.reload(mispredicted)  # Another run may have added to it meanwhile.
    tables = {"CPU": mispredicted.CPU, "CUDA": mispredicted.CUDA}
    lacking = tables["LACKING_ON_CUDA"] = mispredicted.LACKING_ON_CUDA
    for name, dtype in refusals.refused - refusals.taken:
        lacking[name] = tuple(sorted({dtype, *lacking.get(name, ())}))
    table = tables[rig.NATIVE.upper()]
    for name, calls in audit.wrong.items():
        known = {frozenset({condition, "always"}) for condition in table.get(name, ())}
        table[name] = tuple(sorted(fewest_conditions(calls | known)))
    text = HEAD + "".join(
        f"{title}: dict[str, tuple[str, ...]] = {dict(sorted(rows.items()))!r}\n"
        for title, rows in tables.items()
    )
    Path(mispredicted.__file__).write_text(text)


if __name__ == "__main__":
    sys.exit(main())
