"""Kinds of error that every program words in its own way, each told by the topics of its message.

They are far looser than signs, so they are tried only on errors that a log ends with and that show
no sign. The first that fits wins.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    cause: str
    topics: tuple[str, ...]  # Each in the form of a sign's words. The message must have them all.
    unless: str = ""  # Words that it must not have.
    # The words could be a typing mistake, so the program's own code must not have raised them.
    is_of_packages: bool = False


_GPU = "(GPU|CUDA|NVIDIA|ROCm)"
_NO_MEMORY = (
    "(out of memory|out-of-memory|(not enough|insufficient) (|free |available |system |host )"
    "memory|(failed to|unable to|cannot|can't|could not|couldn't) (allocate|alloc)|allocation "
    "(|of size # |of # bytes )failed|(re|m)alloc of size # failed)"
)
_GENERATION = (
    "(compute capabilit|CUDA capabilit|device capabilit|GPU arch|CUDA arch|sm#|gfx#|Ampere|"
    "Hopper|Blackwell|Turing GPU|Ada Lovelace)"
)
_LACKS = (
    "(require|only support|supported only|supports only|only available|not support|unsupported|"
    "or higher|or newer|or later|or above|at least|too old|not available|no compiled|incompatible|"
    "not compatible|not find compatible|to be true|no such file|must be)"
)
_MISSING = (
    "(not found|cannot find|could not find|couldn't find|can't find|unable to find|failed to find|"
    "(cannot|could not|can't) be (found|located|loaded)|(cannot|could not|can't|unable to|failed "
    "to) (load|open|locate|execute)|no such file|not installed|does not exist|is not set)"
)
_PACKAGES = (
    "torch|transformers|tokenizers|huggingface(-|_)hub|accelerate|peft|trl|diffusers|datasets|"
    "bitsandbytes|deepspeed|vllm|sglang|sgl(-|_)kernel|flash(-|_)attn|flashinfer|xformers|triton|"
    "unsloth|jax|flax|tensorflow|keras|numpy|scipy|protobuf|mmcv|mmengine|timm|onnx|tensorrt|"
    "cupy|numba|lightning|pytorch|optimum|megatron"
)

KINDS = (
    Kind("shm-too-small", ("/dev/shm", "(exceeds|too small|not enough|insufficient|no space)")),
    Kind(
        "cuda-oom",
        (
            _NO_MEMORY,
            "(GPU|CUDA|VRAM|ROCm|Vulkan|device memory|prefill|KV cache|lower resolution|batch size|"
            "compute "
            "(|pp |tg )buffers)",
        ),
        unless="(pinned|host memory|CUDA_Host|CPU buffer|shared memory|unhealthy|resources)",
    ),
    Kind("cuda-oom", ("(too large|too big|not fit|n't fit)", "(VRAM|GPU memory|GPU RAM)")),
    Kind(
        "host-oom-kill",
        (
            _NO_MEMORY,
            "(system memory|host memory|pinned|CPU (memory|buffer|RAM)|mmap|ArrowMemoryError)",
        ),
    ),
    Kind("host-oom-kill", ("(too large|exceeds|more than)", "(system memory|total CPU memory)")),
    Kind(
        "driver-too-old",
        (
            "((NVIDIA|CUDA|GPU|display|graphics) driver|driver version|nvenc)",
            "(too old|outdated|insufficient|or newer|minimum required|update your|upgrade your|"
            "driver does not support)",
        ),
        unless="is installed and running",
    ),
    Kind(
        "cuda-toolkit-mismatch",
        ("(CUDA # or (higher|newer|later|above) is required|requires (CUDA|nvcc) (|version )#)",),
    ),
    Kind("unsupported-gpu-arch", (_GENERATION, _LACKS), unless="(nvcc|TORCH_CUDA_ARCH_LIST)"),
    Kind(
        "unsupported-gpu-arch",
        (
            "(bf16|bfloat16|fp8|float8|fp4|fp16|float16|tf32|FlashAttention)",
            "(not supported (on|by) (your|this|the current) (GPU|device|hardware)|(your|this) "
            "(GPU|device|hardware) (does not|doesn't) support)",
        ),
    ),
    Kind(
        "mixed-devices",
        (
            "(same (|CUDA |GPU )device|same GPU|different (|CUDA )device|different GPU|device "
            "mismatch|inconsistent compute device|incompatible device|multiple devices|two "
            "devices)",
            "(tensor|input|parameter|weight|model|argument|array|cuda#|expect)",
        ),
    ),
    Kind(
        "mixed-devices",
        (
            "(expect|must be|should be|needs to be|cannot generate|but got|but found|but is on)",
            "((CUDA|GPU|CPU) tensor|(on|in) (|the |a )(CUDA|GPU)|tensor on (device|CPU))",
            "(CPU|(CUDA|GPU) tensor|must be on)",
        ),
        unless="(dtype|contiguous|shape|dimension|available)",
    ),
    Kind(
        "invalid-device-ordinal",
        (
            "(GPU (id|index|#)|device (id|index|ordinal|argument|#)|cuda:#|local rank)",
            "(out of range|out of bounds|invalid (GPU|device|CUDA)|not recognized|does not exist|"
            "is not visible|is not available)",
        ),
        unless="(Caught … in replica|device count is 0|list index|tuple index)",
    ),
    Kind(
        "no-visible-gpu",
        (
            "(no (|available |visible |usable |compatible |supported |valid )(|NVIDIA |CUDA |HIP )"
            "(GPU|CUDA device|CUDA-capable|CUDA-enabled GPU)|(available GPUs|device count is) 0|"
            "(found|only) 0 (GPU|CUDA)|none are available|(need|needs|requires) (at least one|a|"
            "an) (|NVIDIA |CUDA )GPU|(only supported|only works|only runs) (on|with) (|NVIDIA |"
            "CUDA )GPU|(CUDA|GPU) (|device |support )is not available|cannot use GPU|without a "
            "GPU)",
            _GPU,
        ),
        unless="(attribute|argument|kernel|no GPU implementation|no_gpu=)",
    ),
    Kind(
        "invalid-device-ordinal",
        (
            "(available GPUs|GPUs (|are )available|visible (GPUs|devices)|number of GPUs|GPU "
            "count|available devices|only # (|CUDA )(GPU|device))",
            "(larger than|greater than|more than|less than|exceeds|but only|not enough)",
        ),
    ),
    Kind(
        "world-size-mismatch",
        (
            "(world size|world-size|number of (processes|ranks))",
            "(not match|n't match|mismatch|divisible|not equal|should equal|(must|should) be "
            "(equal|less|the same)|not exceed|out of range|but the current|invalid parallel)",
        ),
    ),
    Kind(
        "no-nvidia-driver",
        ("(nvcuda.dll|nvml.dll|libcuda.so|libnvidia-ml|nvidia-smi|(NVIDIA|CUDA) driver)", _MISSING),
    ),
    Kind(
        "cuda-toolkit-mismatch",
        (
            "(nvcc|ptxas|libNVVM|libdevice|CUDA (toolkit|compiler|root|installation|headers)|"
            "CUDA_(HOME|PATH)|(cuda…|cudnn|nccl|cublas…).h: No such)",
            _MISSING,
        ),
    ),
    Kind(
        "cuda-library-conflict",
        (
            "(cudnn|cublas|cudart|cufft|cusparse|cusolver|curand|cufile|cutensor|nvrtc|nvinfer|"
            "nvJitLink|libnccl|libnpp|libnvToolsExt|CUDA (|runtime )librar)",
            _MISSING,
        ),
        unless="(algorithm|engine|plan|libnccl-|No module named)",
    ),
    Kind(
        "kernel-build-failed",
        ("(cc1plus|cl.exe|C compiler|host compiler|directory: '(ninja|gcc|cc)')", _MISSING),
    ),
    Kind(
        "kernel-build-failed",
        (
            "(failed to (compile|build)|(compilation|compile|build) (failed|error)|error "
            "(compiling|building)|(could not|unable to) (compile|build))",
            "(kernel|CUDA|triton|nvcc|PTX|cubin|extension|inductor)",
        ),
        unless="(TensorRT|engine)",
    ),
    Kind(
        "package-mismatch",
        (
            f"({_PACKAGES})",
            "(incompatible version|version mismatch|version … (does not|doesn't) match|(is not "
            "compatible|is incompatible) with … #|please (upgrade|downgrade|update your)|please "
            f"install ({_PACKAGES}) #|your (|current |currently installed )version|newer version|"
            "was removed in (|the )NumPy|compiled against (API|ABI) version|or (higher|newer|"
            "later) is required)",
        ),
        unless="(checkpoint|pickle|driver)",
    ),
    Kind(
        "package-mismatch",
        (f"cannot import name … from '({_PACKAGES})",),
        unless="circular import",
        is_of_packages=True,
    ),
    Kind(
        "package-mismatch",
        (f"AttributeError: module '({_PACKAGES})…' has no attribute",),
        is_of_packages=True,
    ),
    Kind(
        "nan-loss",
        (
            "(loss|gradient|grads|grad norm)",
            "((is|are|was|were|became|become|becomes|got|detected|found|contains|encountered) "
            "(|a )(NaN|infinite|not finite|non-finite)|NaN (|or inf |values )(in|detected|"
            "encountered|found|loss))",
        ),
        unless="(TypeError|AttributeError|NameError|KeyError)",
    ),
    Kind(
        "cuda-init-failed",
        (
            "((failed to|unable to|could not|cannot) (init|initialize|initialise) (|the )(CUDA|"
            "NVML)|(CUDA|NVML) (|driver )(init|initialization) (failed|failure))",
        ),
        unless="provider",
    ),
    Kind(
        "dist-env-missing",
        (
            "(LOCAL_RANK|MASTER_ADDR|WORLD_SIZE|torchrun|torch.distributed.(launch|run))",
            "(not set|not defined|only works|must be (set|launched|run)|please (launch|use)|use "
            "(FORCE_TORCHRUN|torchrun))",
        ),
    ),
    Kind(
        "cuda-library-error",
        (
            "(cuBLAS|cuDNN|cuSPARSE|cuSOLVER|cuFFT|cuRAND|CUTLASS|MIOpen|rocBLAS|hipBLAS)",
            "(failed|failure|internal error|STATUS_)",
        ),
        unless="(register|version|import|build|compile)",
    ),
    # An Ollama runner exits with 2 when Go catches a crash, and -1 stands for any signal.
    Kind(
        "native-crash",
        ("runner process (has terminated: exit status 2|no longer running: -1)",),
    ),
)
