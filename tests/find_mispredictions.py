"""Add to `server/mispredicted.py` what the operator database shows on TEST_DEVICE.

Entries that other releases of torch have shown are kept. To start afresh, empty its tables.
"""

import importlib
import os
import sys
import tempfile
from pathlib import Path

import operator_database
import rgpu  # noqa: F401
import rig
from outboard.device import corrections, session
from outboard.server import catalog, mispredicted
from outboard.wire import plans

HEAD = '''"""The operations whose results are not as predicted, and for which inputs.

Written by `make mispredicted`, from PyTorch's operator database. device/corrections.py uses it.
"""

'''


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

    def are_needed(self, traits, arguments):
        return True

    def apply(self, traits, arguments, predicted):
        return None

    def learn(self, traits, arguments, predicted, real):
        # The core gives a structured operation CUDA's strides. A CPU's are repaired by a copy.
        with_strides = rig.NATIVE == "cuda" or not catalog.is_structured(traits.name)
        for ours, theirs in zip(predicted[: traits.first_note], real, strict=False):
            are_empty = all(isinstance(p, plans.Layout) and not p.span for p in (ours, theirs))
            if _essence(ours, with_strides) != _essence(theirs, with_strides) or (
                are_empty and (ours.dtype, ours.sizes) != (theirs.dtype, theirs.sizes)
            ):
                met = frozenset(corrections.conditions_met(arguments))
                self.wrong.setdefault(traits.base_name, set()).add(met)


def fewest_conditions(calls):
    """Return conditions of which each call meets one, and as few other calls as can be."""
    choices = ({"permuted"}, {"half"}, {"half", "permuted"}, {"always"})
    return next(choice for choice in choices if all(choice & met for met in calls))


def main():
    audit = Audit()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(rig.device_variables(Path(folder)), RGPU_TOKEN=rig.TOKEN)
        with rig.serving() as server:
            os.environ["RGPU_OPSERVER"] = server.address
            object.__setattr__(session.current(), "corrections", audit)
            for name in operator_database.OPERATIONS:
                operator_database.outcomes(name, "rgpu")
            session.reset()
    importlib.reload(mispredicted)  # Another run may have added to it meanwhile.
    tables = {"CPU": mispredicted.CPU, "CUDA": mispredicted.CUDA}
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
