"""What the last release promised: its names in `names.txt`, and files that it wrote in `files`."""

import json
import re
from pathlib import Path

FOLDER = Path(__file__).parent
NAMES = (FOLDER / "names.txt").read_text().splitlines()


def removed_names(changelog):
    """A name may go only with a line that also gives the upgrade step."""
    return set(re.findall(r"(?m)^- `([^`]+)` is removed\. \S", changelog))


def assert_kept(kind, present):
    """Check the promised names that start with `kind` against those that are present."""
    promised = {name for name in NAMES if name.startswith(f"{kind} ")}
    assert promised, f"names.txt has nothing under {kind!r}"
    removed = removed_names((FOLDER.parent.parent / "CHANGELOG.md").read_text())
    broken = promised - removed - {f"{kind} {name}" for name in present}
    assert not broken, f"Keep these, or give their upgrade steps in CHANGELOG.md: {sorted(broken)}"


def _keys(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from _keys(item, f"{prefix}{key}.")


def json_of(command, output):
    """Parse a command's JSON, and check that it has every promised key. No list may be empty."""
    parsed = json.loads(output)
    assert_kept(f"json {command}:", _keys(parsed))
    return parsed
