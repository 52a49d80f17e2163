"""The one door to PyTorch's private names. A test checks every row against the installed torch.

`internals.NAME` finds its row at first use, since some rows import Dynamo, which takes seconds.
"""

import pkgutil
import sys
from typing import Any

import torch

from outboard.errors import Unsupported

TRITON_NODES = "torch._higher_order_ops.triton_kernel_wrap"
NAMES = {
    "clear_fft_plans": "torch:_cufft_clear_plan_cache",
    "fft_plans": "torch:_cufft_get_plan_cache_size",
    "is_left_aligned": "torch:_nested_tensor_from_mask_left_aligned",
    "limit_fft_plans": "torch:_cufft_set_plan_cache_max_size",
    "most_fft_plans": "torch:_cufft_get_plan_cache_max_size",
    "negative_view": "torch:_neg_view",
    "register_device_module": "torch:_register_device_module",
    "added_device_name": "torch._C:_get_privateuse1_backend_name",
    "all_operations": "torch._C:_dispatch_get_all_op_names",
    "are_transforms_active": "torch._C:_are_functorch_transforms_active",
    "attention_priority": "torch._C:_get_sdp_priority_order",
    "BatchNormBackend": "torch._C:_BatchNormBackend",
    "c10d": "torch._C:_distributed_c10d",
    "work_from_future": "torch._C:_distributed_c10d._create_work_from_future",
    "DeviceType": "torch._C:_autograd.DeviceType",
    "disabled_torch_function": "torch._C:_disabled_torch_function_impl",
    "dispatch_keys_of": "torch._C:_dispatch_keys",
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "excluding_keys": "torch._C:_ExcludeDispatchKeyGuard",
    "fft_functions": "torch._C:_fft",
    "get_overload": "torch._C:_get_operation_overload",
    "get_schema": "torch._C:_get_schema",
    "has_kernel": "torch._C:_dispatch_has_kernel",
    "has_kernel_for": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "is_cudnn_enabled": "torch._C:_get_cudnn_enabled",
    "linalg_functions": "torch._C:_linalg",
    "nn_functions": "torch._C:_nn",
    "operations_with_kernel": "torch._C:_dispatch_get_registrations_for_dispatch_key",
    "parse_dispatch_key": "torch._C:_dispatch_key_parse",
    "parse_schema": "torch._C:parse_schema",
    "select_batch_norm_backend": "torch._C:_select_batch_norm_backend",
    "set_allocator_settings": "torch._C:_accelerator_setAllocatorSettings",
    "set_script_hooks": "torch._C:_jit_set_emit_hooks",
    "special_functions": "torch._C:_special",
    "storage_use_count": "torch._C:_storage_Use_Count",
    "takes_numbers_as_tensors": "torch._C:_should_allow_numbers_as_tensors",
    "TensorBase": "torch._C:TensorBase",
    "torch_functions": "torch._C:_VariableFunctions",
    "tracing_state": "torch._C:_get_tracing_state",
    "without_torch_dispatch": "torch._C:_DisableTorchDispatch",
    "without_torch_function": "torch._C:DisableTorchFunction",
    "dynamo_callback": "torch._C:_dynamo.eval_frame.get_eval_frame_callback",
    "ProfilerState": "torch._C._profiler:ProfilerState",
    "graph_break": "torch._dynamo:graph_break",
    "mark_static": "torch._dynamo:mark_static",
    "register_backend": "torch._dynamo:register_backend",
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "RestartAnalysis": "torch._dynamo.exc:RestartAnalysis",
    "SkipFrame": "torch._dynamo.exc:SkipFrame",
    "DynamoUnsupported": "torch._dynamo.exc:Unsupported",
    "TorchDynamoException": "torch._dynamo.exc:TorchDynamoException",
    "dynamo_times": "torch._dynamo.utils:calculate_time_spent",
    "ConstantVariable": "torch._dynamo.variables:ConstantVariable",
    "make_boxed_func": "torch._functorch.aot_autograd:make_boxed_func",
    "min_cut_partition": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "flex_backward": "torch._higher_order_ops.flex_attention:flex_attention_backward",
    "flex_forward": "torch._higher_order_ops.flex_attention:flex_attention",
    "triton_functional": f"{TRITON_NODES}:triton_kernel_wrapper_functional",
    "triton_mutation": f"{TRITON_NODES}:triton_kernel_wrapper_mutation",
    "inductor_compile": "torch._inductor:compile",
    "list_mode_options": "torch._inductor:list_mode_options",
    "select_decomp_table": "torch._inductor.decomposition:select_decomp_table",
    "OpOverload": "torch._ops:OpOverload",
    "rng_prims": "torch._prims:rng_prims",
    "suggest_memory_format": "torch._prims_common:suggest_memory_format",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "unset_fake_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "print_options": "torch._tensor_str:PRINT_OPTS",
    "enable_record_function": "torch.autograd:_enable_record_function",
    "is_profiling": "torch.autograd:_profiler_enabled",
    "cuda_sleep": "torch.cuda:_sleep",
    "memory_snapshot": "torch.cuda.memory:_snapshot",
    "record_memory_history": "torch.cuda.memory:_record_memory_history",
    "process_groups": "torch.distributed.distributed_c10d:_world",
    "script_unit": "torch.jit._state:_python_cu",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "without_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "has_triton_package": "torch.utils._triton:has_triton_package",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
}
# Only a CUDA build has these. Two are used in place, by scripts that may lack outboard.
CUDA_NAMES = {
    "cuda_architectures": "torch._C:_cuda_getArchFlags",
    "end_allocating_to_pool": "torch._C:_cuda_endAllocateToPool",
    "has_cuda_context": "torch._C:_cuda_hasPrimaryContext",
    "release_pool": "torch._C:_cuda_releasePool",
}
# Private attributes, which are used in place: by a class or an object that has each.
ATTRIBUTES = {
    "torch:ops.aten.add.Tensor": ("_op", "_schema"),
    "torch:Tensor": (
        *(
            "_indices",
            "_values",
            "_is_zerotensor",
            "_version",
            "_make_subclass",
            "_make_wrapper_subclass",
        ),
    ),
    "torch:UntypedStorage": ("_cdata",),
    "torch:library.Library": ("_destroy",),
    "torch._C:ScriptModule": ("_get_method", "_method_names"),
    "torch.autograd:forward_ad": ("_current_level",),
    "torch.distributed:ProcessGroup": (
        *("_allgather_base", "_reduce_scatter_base", "_start_coalescing", "_end_coalescing"),
        *("_get_backend", "_register_backend", "_set_default_backend"),
    ),
    "torch._C:_distributed_c10d.Backend.Options": ("_timeout",),
    "torch.nn:Module()": ("_buffers", "_parameters"),
    "torch.cpu.amp:GradScaler()": ("_device", "_growth_tracker", "_per_optimizer_states", "_scale"),
    "torch.utils._python_dispatch:TorchDispatchMode": ("_should_skip_dynamo",),
    "multiprocessing.queues:Queue": ("_on_queue_feeder_error",),
}
DYNAMO, INDUCTOR_PRIMS = "torch._dynamo", "torch._inductor.inductor_prims"
DYNAMO_CALLER = "_dynamo/variables/torch.py"  # In torch's folder.
DYNAMO_BUILDER = "_dynamo/variables/builder.py"


def lacking(name: str) -> Unsupported:
    return Unsupported(
        f"torch {torch.__version__} has no {name.replace(':', '.')}, which outboard needs.",
        "Use a torch from 2.11 to 2.16, or upgrade outboard.",
    )


def is_dynamo_imported() -> bool:
    return DYNAMO in sys.modules


def __getattr__(name: str) -> Any:
    if (path := NAMES.get(name) or CUDA_NAMES.get(name)) is None:
        raise AttributeError(f"{name} has no row in outboard/pytorch/internals.py.")
    try:
        found = globals()[name] = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise lacking(path) from error
    return found
