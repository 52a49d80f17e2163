"""Follow the client's global PyTorch settings."""

import operator

import torch

from outboard import settings
from outboard.wire import messages

_MATMUL, _HOST_MATMUL = "cuda.matmul.fp32_precision", "mkldnn.matmul.fp32_precision"
_CONVOLUTION, _RNN = "cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision"

Switches = dict[str, bool | str]

_followed: messages.Configure | None = None  # Like the settings themselves, it is the process's.


def followed() -> messages.Configure | None:
    return _followed


def follow(command: messages.Configure | None) -> None:
    global _followed
    if command is None or command is _followed:
        return
    _followed = command
    torch.set_default_dtype(getattr(torch, command.default_dtype))
    if torch.get_deterministic_debug_mode() != command.deterministic:
        torch.set_deterministic_debug_mode(command.deterministic)
    switches = dict(zip(messages.BACKEND_SWITCHES, command.switches, strict=True))
    switches |= _tf32_overrides(switches, settings.TF32.read())
    _set_older_switches(switches)
    for path, value in switches.items():
        owner_path, _, name = path.rpartition(".")
        owner = operator.attrgetter(owner_path)(torch.backends)
        if getattr(owner, name) != value:
            setattr(owner, name, value)


def _tf32_overrides(switches: Switches, is_allowed: bool | None) -> Switches:
    if is_allowed is False:
        return dict.fromkeys((_MATMUL, _HOST_MATMUL, _CONVOLUTION, _RNN), "ieee")
    return {_MATMUL: "tf32"} if is_allowed and switches[_MATMUL] == "none" else {}


def _set_older_switches(switches: Switches) -> None:
    """Inductor reads these, and reading one raises if it disagrees with the newer ones."""
    fast = "medium" if switches[_HOST_MATMUL] == "bf16" else "high"
    torch.set_float32_matmul_precision(fast if switches[_MATMUL] == "tf32" else "highest")
    torch.backends.cudnn.allow_tf32 = switches[_CONVOLUTION] == "tf32"
