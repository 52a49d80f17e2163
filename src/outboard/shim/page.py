"""Print docs/shim-calls.md, from the call table."""

import textwrap

from outboard.shim.calls import LIBRARIES
from outboard.shim.rows import Mode

_START = """# The shim's calls

**None of these has run on a real GPU.** Each one's parameters are checked against NVIDIA's headers,
and the tests run a part of them against a stand-in driver. A runtime call waits as the driver's
does, and [some wait less](shim.md#what-waits) than is listed. Every other call says that it is
lacking. `make docs` writes this page from `src/outboard/shim/calls`.
"""


def page() -> str:
    parts = [_START]
    for library in LIBRARIES:
        parts.append(f"## {library.soname}\n")
        for mode in Mode:
            if names := dict.fromkeys(call.name for call in library.calls if call.mode is mode):
                parts.append(
                    textwrap.fill(f"**{mode.value.capitalize()}:** {', '.join(names)}", 100) + "\n"
                )
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
