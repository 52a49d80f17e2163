"""Every name in PyTorch that outboard replaces, and the only way to replace one.

A target is written `module:attribute`. One that has no row here is refused, and so is one that this
torch lacks. So a renamed target fails at once, and is never left unpatched without a word.
"""

import enum
import importlib
from collections.abc import Callable
from typing import Any

from outboard.pytorch.internals import lacking


class Found(enum.Enum):
    """Where a target exists."""

    ALWAYS = enum.auto()
    IN_CUDA_BUILDS = enum.auto()  # The patch adds it to other builds.
    IN_NEWER_RELEASES = enum.auto()


def _rows(owner: str, names: str, found: Found = Found.ALWAYS) -> dict[str, Found]:
    return {owner + name: found for name in names.split()}


_OF_GROUPS = "init_process_group destroy_process_group batch_isend_irecv"
# Plain `import rgpu` patches these. The comments name the modules of outboard.device that do it.
_BY_RGPU = {
    # patches/autocast.py
    **_rows("torch:", "set_autocast_enabled set_autocast_dtype set_autocast_gpu_dtype"),
    **_rows("torch.library:", "Library.impl _cast"),
    **_rows("torch.amp.autocast_mode:", "_cast"),
    **_rows("torch._library.custom_ops:", "_cast"),
    # patches/capturing.py
    **_rows("torch.optim:Optimizer.", "_accelerator_graph_capture_health_check"),
    **_rows("torch.accelerator:", "Graph", Found.IN_NEWER_RELEASES),
    # patches/lazy_reads.py. csrc/python/builtins.cpp changes the last four in place.
    **_rows("json:JSONEncoder.", "iterencode"),
    **_rows("statistics:", "_coerce"),
    **_rows("torch._dynamo.variables.builder:", "VariableBuilder._wrap"),
    **_rows("torch:", "Tensor.item tensor as_tensor asarray Tensor.new_tensor"),
    # patches/local_backward.py
    **_rows("torch.autograd:", "_engine_run_backward"),
    **_rows("torch.autograd.graph:", "_engine_run_backward"),
    # patches/model_state.py, moving.py and weights.py
    **_rows("torch.nn:", "Module._apply Module.__setstate__ Module.eval Parameter.__new__"),
    **_rows("torch.amp:GradScaler.", "_unscale_grads_"),
    **_rows("torch.jit._serialization:", "wrap_cpp_module"),
    # patches/printing.py and reading_ahead.py
    **_rows("torch._tensor_str:", "_tensor_str"),
    **_rows("torch.serialization:", "location_tag"),
    **_rows("torch:UntypedStorage.", "cpu _write_file"),
    # patches/profiling.py, and the alias again
    **_rows("torch.autograd.profiler:", "profile.__init__"),
    # patches/saving.py
    **_rows("torch.serialization:", "_save _legacy_save _open_file_like _open_zipfile_writer"),
    **_rows("torch.package:", "PackageExporter.save_pickle"),
    **_rows("torch._C:", "import_ir_module import_ir_module_from_buffer"),
    **_rows("torch._C:ScriptFunction.", "save save_to_buffer"),
    **_rows("torch._C:ScriptModule.", "save save_to_buffer"),
    **_rows("torch._C:ScriptModule.", "_save_for_mobile _save_to_buffer_for_mobile"),
    **_rows("torch.jit._serialization:", "validate_map_location"),
    **_rows("torch.export.pt2_archive._package:", "package_pt2 load_pt2"),
    # compiling/
    **_rows("torch:", "_TorchCompileInductorWrapper.__call__"),
    **_rows("torch._C:", "_conv_determine_backend_memory_format"),
    **_rows("torch._dynamo.trace_rules:", "check"),
    **_rows("torch._dynamo.utils:", "warn_once"),
    **_rows("torch.nn.attention.flex_attention:", "_validate_device"),
    # distributed/
    **_rows("torch.distributed:", _OF_GROUPS),
    **_rows("torch.distributed:", "is_nccl_available ProcessGroup.recv ProcessGroup.barrier"),
    **_rows("torch.distributed.distributed_c10d:", f"{_OF_GROUPS} _new_process_group_helper"),
    **_rows("torch.distributed.device_mesh:", "DeviceMesh.__init__"),
    # triton/
    **_rows("torch.utils._triton:", "has_triton"),
    **_rows("torch._dynamo.utils:", "is_compile_supported"),
}
# The cuda alias patches these too.
_BY_ALIAS = {
    # alias/cuda_module.py, which also answers or refuses every public name in ANSWERED_MODULES
    **_rows("torch.cuda:", "_lazy_init _exchange_device _maybe_exchange_device _sleep"),
    **_rows("torch.cuda.memory:", "_record_memory_history _snapshot _dump_snapshot"),
    **_rows("torch.cuda.jiterator:", "_JittedFunction.__call__"),
    **_rows("torch._C:", "_cuda_clearCublasWorkspaces _cuda_isInBadFork", Found.IN_CUDA_BUILDS),
    **_rows("torch.backends.cuda:", "is_built cuFFTPlanCache cuFFTPlanCache.clear"),
    **_rows("torch.backends.cudnn:m.", "is_available version"),
    **_rows("torch.version:", "cuda"),
    # alias/device_arguments.py
    **_rows("torch.cuda.amp.common:", "amp_definitely_not_available"),
    **_rows("torch.amp:GradScaler.", "__init__"),
    **_rows("torch.profiler.profiler:", "supported_activities"),
    **_rows("torch.accelerator:", "current_accelerator device_count _get_device_index"),
    **_rows("torch.accelerator.memory:", "_get_device_index"),
    **_rows("torch:", "rgpu.device_count"),
    # alias/parallel.py
    **_rows("torch._C:", "_broadcast _broadcast_coalesced _scatter _gather", Found.IN_CUDA_BUILDS),
    **_rows("torch.nn.parallel.data_parallel:", "_get_all_device_indices"),
    **_rows("torch.nn.parallel.data_parallel:", "_get_available_device_type"),
    # alias/scripts.py
    **_rows("torch._C:", "_jit_script_class_compile"),
    # alias/storages.py
    **_rows("torch.storage:", "_to"),
    **_rows("torch:UntypedStorage.", "__new__ cuda is_cuda"),
    **_rows("torch:TypedStorage.", "device is_cuda"),
    # alias/tensors.py
    **_rows("torch:", "get_default_device set_default_tensor_type"),
    **_rows("torch:Tensor.", "__new__ cuda type"),
    **_rows("torch.nn.utils.rnn:", "PackedSequence.is_cuda"),
    **_rows("threading:", "Thread.start"),
    # alias/tracing.py
    **_rows("torch._subclasses.fake_tensor:", "FakeTensorMode.dispatch"),
    **_rows("torch._dynamo.variables:TensorVariable.", "method_attr_device method_attr_is_cuda"),
    **_rows("torch._dynamo.variables:", "UserDefinedClassVariable._in_graph_classes"),
    **_rows("torch._dynamo.variables.torch:", "constant_fold_functions_need_guards"),
    # csrc/python/alias.cpp changes these in place, inside CPython's descriptors and types.
    **_rows("torch._C:TensorBase.", "device is_cuda _make_wrapper_subclass"),
    **_rows("torch._C:", "Generator.device Stream.device Event.device StorageBase.device"),
    **_rows("torch._C:", "device.__new__ Generator.__new__ Stream.__new__ Event.__new__"),
    **_rows("torch._C:", "_VariableFunctions.asarray"),
}
_BY_OUTBOARD_PROFILE = _rows("torch.autograd.profiler:", "profile._prepare_trace")
TARGETS = _BY_RGPU | _BY_ALIAS | _BY_OUTBOARD_PROFILE
# Any name in these modules may be patched. Which ones they have changes with each release.
ANSWERED_MODULES = frozenset(
    f"torch.cuda{suffix}"
    for suffix in (
        *("", ".memory", ".random", ".graphs", ".streams", ".nvtx", ".profiler"),
        *(".tunable", ".nccl", ".gds", ".green_contexts", ".graph_annotations"),
    )
)


def _locate(target: str) -> tuple[Any, str]:
    """Return what holds the target, or None if this torch lacks that, and the target's name."""
    module, _, path = target.partition(":")
    if target not in TARGETS and module not in ANSWERED_MODULES:
        raise LookupError(f"{target} has no row in outboard/pytorch/patching.py.")
    *owners, name = path.split(".")
    try:
        owner: Any = importlib.import_module(module)
    except ModuleNotFoundError:
        return None, name
    for each in owners:
        owner = getattr(owner, each, None)
    return owner, name


def exists(target: str) -> bool:
    owner, name = _locate(target)
    return owner is not None and hasattr(owner, name)


def original(target: str) -> Any:
    """Return what is there now, which may be an earlier patch."""
    if not exists(target):
        raise lacking(target)
    return getattr(*_locate(target))


def put(target: str, replacement: Any) -> None:
    if not exists(target) and TARGETS.get(target) is not Found.IN_CUDA_BUILDS:
        raise lacking(target)
    setattr(*_locate(target), replacement)


def wrap(target: str, make: Callable[[Any], Any]) -> None:
    put(target, make(original(target)))
