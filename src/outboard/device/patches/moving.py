"""Tell the progress bar which module is being moved, so that it can show the whole size."""

import functools
from typing import Any

from outboard.device.session import progress
from outboard.pytorch import patching


def install() -> None:
    move = patching.original("torch.nn:Module._apply")

    @functools.wraps(move)
    def move_and_tell(module: Any, *arguments: Any, **keywords: Any) -> Any:
        progress.moving.append(module)
        try:
            return move(module, *arguments, **keywords)
        finally:
            progress.moving.pop()

    patching.put("torch.nn:Module._apply", move_and_tell)
