"""Operations that only the client knows. They fail on every server, and after their call."""

import torch

_library = torch.library.Library("late", "DEF")
_library.define("fail(Tensor x) -> Tensor")
_library.define("fail_(Tensor(a!) x) -> ()")
_library.impl("fail", torch.empty_like, "Meta")
_library.impl("fail_", lambda x: None, "Meta")
torch.library.register_autograd("late::fail", lambda context, gradient: gradient, lib=_library)

fail, fail_ = torch.ops.late.fail, torch.ops.late.fail_
