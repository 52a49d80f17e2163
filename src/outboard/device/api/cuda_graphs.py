"""CUDA graphs for `torch.rgpu`. The core holds a capture, and the server makes the real graph."""

import itertools
import types
from typing import Any

import torch

from outboard.device import session
from outboard.device.api import devices, streams
from outboard.device.core import Capture, core
from outboard.device.session import failures
from outboard.errors import Unsupported
from outboard.wire import messages

Pool = tuple[int, int]

_pools = itertools.count(1)
_MAKE_GRAPHED = torch.cuda.make_graphed_callables
_HOST_ONLY = (
    *("debug_dump", "raw_cuda_graph", "raw_cuda_graph_exec", "get_graph_data"),
    *("begin_capture_to_if_node", "begin_capture_to_while_node", "get_currently_capturing_graph"),
)


def is_current_stream_capturing() -> bool:
    return core.is_capturing()


def graph_pool_handle() -> Pool:
    return 0, next(_pools)


class CUDAGraph:
    """As `torch.cuda.CUDAGraph`. It also keeps alive every tensor that it reads or writes."""

    def __init__(self, keep_graph: bool = False) -> None:
        self._open: Capture | None = None
        self._captured: Capture | None = None
        self._needed: list[object] = []
        self._pool = graph_pool_handle()

    def capture_begin(
        self, pool: Pool | None = None, capture_error_mode: str = "global", **_: bool
    ) -> None:
        if self._captured:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. Call reset(), or make "
                "another."
            )
        self._pool = pool or graph_pool_handle()
        self._open = core.Capture()

    def capture_end(self) -> None:
        self._end(is_abandoned=False)

    def _end(self, is_abandoned: bool) -> None:
        capture, self._open = self._open, None
        if capture is None:
            raise RuntimeError("capture_end() was called with no capture_begin() before it.")
        if opened := session.if_open():
            self._needed, opened.needed_by_capture = opened.needed_by_capture, []
        reply = messages.decode_reply(capture.end(self._pool[1], is_abandoned))
        if isinstance(reply, messages.Done):
            self._captured = capture
            core.forget_what_fitted()  # The graph has taken some for itself.
        elif not is_abandoned:
            assert isinstance(reply, messages.NotCaptured)
            site = None if reply.step is None else capture.site_of(reply.step)
            raise failures.capture_error(reply.failure, site)

    def replay(self) -> None:
        if self._captured is None:
            raise RuntimeError(
                "Called CUDAGraph::replay without a preceding successful capture. Capture it with "
                "torch.cuda.graph first."
            )
        self._captured.replay()

    def reset(self) -> None:
        self._open, self._captured, self._needed = None, None, []

    def pool(self) -> Pool:
        return self._pool

    def pools(self) -> list[Pool]:
        return [self._pool]

    def instantiate(self) -> None:
        """The server has done so at the capture's end."""

    def register_generator_state(self, generator: torch.Generator) -> None:
        """The server registers every generator."""

    def enable_debug_mode(self) -> None:
        """Debug mode matters only to `debug_dump`, which raises."""

    def __getattr__(self, name: str) -> Any:
        if name in _HOST_ONLY or name.endswith(("_hook", "_callback")):
            raise Unsupported(
                f"CUDAGraph.{name} does not work on a remote GPU.",
                "Leave it out, or run the program there with `outboard run --on-host`.",
            )
        raise AttributeError(f"'CUDAGraph' object has no attribute {name!r}")


class graph:
    """As `torch.cuda.graph`. If the block raises, nothing is captured."""

    def __init__(
        self,
        cuda_graph: CUDAGraph,
        pool: Pool | None = None,
        stream: torch.Stream | None = None,
        capture_error_mode: str = "global",
        **_: bool,
    ) -> None:
        self.cuda_graph, self._pool = cuda_graph, pool
        self.capture_stream = stream or streams.Stream()
        self._on_stream = streams.stream(self.capture_stream)

    def __enter__(self) -> None:
        devices.synchronize()  # An earlier failure is raised here, and not blamed on the capture.
        self._on_stream.__enter__()
        try:
            self.cuda_graph.capture_begin(self._pool)
        except BaseException:
            self._on_stream.__exit__()
            raise

    def __exit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        try:
            self.cuda_graph._end(is_abandoned=True) if kind else self.cuda_graph.capture_end()
        finally:
            self._on_stream.__exit__()


class AcceleratorGraph(CUDAGraph):
    """As `torch.accelerator.Graph`, which captures on the current stream."""

    def __init__(self, keep_graph: bool = False, *, pool: Pool | None = None, **_: str) -> None:
        super().__init__()
        self._shared_pool = pool

    def capture_begin(self, *_: Any, **__: Any) -> None:
        super().capture_begin(self._shared_pool)

    def __enter__(self) -> None:
        devices.synchronize()
        self.capture_begin()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._end(is_abandoned=kind is not None)


class _TorchWithOurCuda:
    def __getattr__(self, name: str) -> Any:
        return getattr(torch, "rgpu" if name == "cuda" else name)


def make_graphed_callables(*arguments: Any, **keywords: Any) -> Any:
    """PyTorch's own function, over our graphs."""
    names = {"torch": _TorchWithOurCuda(), "graph_pool_handle": graph_pool_handle}
    code, defaults = _MAKE_GRAPHED.__code__, _MAKE_GRAPHED.__defaults__
    function = types.FunctionType(code, _MAKE_GRAPHED.__globals__ | names, None, defaults)
    return function(*arguments, **keywords)
