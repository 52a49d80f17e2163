"""What outboard keeps for a user is for that user alone."""

import contextlib
from pathlib import Path


def make_folder(folder: Path) -> Path:
    """Make one of outboard's own folders, or close it to others if it was open.

    A link is the user's own, and may lead to a folder that they share. Only what is below it is
    closed.
    """
    ours = [folder, *folder.parents]
    ours = ours[: [path.name for path in ours].index("outboard") + 1]
    ours[-1].parent.mkdir(parents=True, exist_ok=True)
    for path in reversed(ours):
        path.mkdir(mode=0o700, exist_ok=True)
        if not path.is_symlink() and path.stat().st_mode & 0o077:
            with contextlib.suppress(PermissionError):
                path.chmod(0o700)
    return folder
