"""Faults of torch's build, the driver or the container."""

from outboard.explain.causes.base import IN_AN_ERROR, Cause, Sign, Weight, cuda_error

CAUSES = (
    Cause(
        "no-visible-gpu",
        "The process can see no GPU.",
        fault="environment",
        retry="yes",
        remedies=(
            "Check `CUDA_VISIBLE_DEVICES`, in the shell and wherever the script sets it.",
            "On a cluster, ask the scheduler for a GPU. On a laptop, use `outboard run --host "
            "HOST`.",
            "`outboard doctor` finds what else is in the way.",
        ),
        signs=(
            "No (CUDA|HIP) GPUs are available",
            "(no CUDA-capable device is detected|cudaErrorNoDevice)",
            Sign("CUDA_ERROR_NO_DEVICE", unless="failed call to cuInit"),
            Sign(
                "(no GPUs found|No devices were found|No supported gpu backend found|no CUDA "
                "accelerator is available)",
                unless="NET/|Falling back",
            ),
            "(but|because) torch.cuda.is_available is False",
            Sign(
                "(Torch is not able to use GPU|CUDAAccelerator can not run on your system|But your "
                "machine only has: [])",
                unless=r"only has: \[\d",
            ),
            "(Invalid CUDA 'device … requested|No visible GPU devices)",
            "(no GPU resources available|Cannot access accelerator device when none is available)",
            "but torch.cuda.device_count is 0",
            Sign(
                "((CUDA|GPU) (is not available|not available|unavailable)|No (|CUDA |NVIDIA )(GPU|"
                "GPUs|CUDA device|CUDA devices) (|is |are )(found|available|detected))",
                line=r"^(?!Import)\w*(Error|Exception): ",
            ),
            Sign(
                "AssertionError",
                line="^AssertionError$",
                near=r"assert torch.cuda.is_available\(\)[\s^~]*AssertionError",
            ),
            Sign("No devices found", line=r"^No devices found\.?$"),
            "(0 active drivers … There should only be one|Failed to infer device type)",
            "(Unsloth cannot find any torch accelerator|GPU device not found)",
            Sign("(no platforms that are instances of gpu are present|Unknown backend (cuda|gpu))"),
            Sign(
                "Cannot assign a device for operation … GPU:# but available devices are",
                unless="GPU:0 \\]",
            ),
            Sign("No (|NVIDIA )GPU found", line=r"^\w*(Error|Exception): \w+: "),
            Sign(
                "(No GPU/TPU found, falling back to CPU|No visible GPU is found)",
                Weight.BYSTANDER,
                is_fallback=True,
            ),
            Sign(
                "(requires (|a |an )(CUDA|GPU|NVIDIA GPU)(| device| GPU)|(GPU|CUDA) is (required|"
                "needed)|(Could "
                "not|Cannot|Unable to) (find|detect) (a|any) (GPU|CUDA device)|"
                "only available for GPU|"
                "can only be used on CUDA|No (|available )(GPU|GPUs) (|are |is )available)",
                line=r"^(?!Import)\w*(Error|Exception): ",
                unless=r"CUDA \W{0,3}\d|toolkit|capabilit|allocation|version",
            ),
            cuda_error("100"),
            Sign(
                "(Attempting to deserialize object on a CUDA device|GPU is not accessible|"
                "No accelerator found|No CUDA device|no CUDA devices|CUDA device not found)",
                line=IN_AN_ERROR,
            ),
            Sign("not implemented for 'Half'", Weight.BYSTANDER, line="_cpu|LayerNormKernelImpl"),
            "NVRM: No NVIDIA (graphics adapter|GPU) found",
            Sign("no compatible GPUs were discovered", Weight.BYSTANDER),
            Sign("Device string must not be empty", amid="vllm"),
        ),
        weight=Weight.SYMPTOM,
        is_survivable=True,
        is_of_one_gpu=True,
    ),
    Cause(
        "cpu-only-torch",
        "This torch, or the library that the error names, was built without CUDA.",
        fault="environment",
        retry="no",
        remedies=(
            "Install a CUDA build. `outboard doctor` says which one fits this driver and GPU.",
            "If this machine has no NVIDIA GPU, use another's: `outboard run --host HOST SCRIPT`.",
        ),
        signs=(
            "Torch not compiled with CUDA enabled",
            "(PyTorch is not linked with support for cuda|Cannot initialize CUDA without ATen_cuda "
            "library)",
            "module 'torch._C' has no attribute "
            "'_cuda_(setDevice|getDevice|getDeviceCount|resetPeakMemoryStats)'",
            "torch … was built without CUDA",
            Sign("a CUDA-enabled jaxlib is not installed", Weight.BYSTANDER, is_fallback=True),
            Sign('Could not find registered platform with name: "cuda"', line="Error|^registered"),
            Sign("has no attribute 'GpuAllocatorConfig'", line=r"Error: .*(cuda|gpu)"),
            Sign(
                "(package was not compiled with CUDA|not compiled with (CUDA|GPU) enabled|"
                "installed CPU "
                "version|PaddlePaddle is not compiled with CUDA|"
                "XGBoost version not compiled with GPU)",
                line=IN_AN_ERROR,
            ),
            "Could not run 'aten::empty(_strided|.memory_format)' with arguments from the 'CUDA' "
            "backend",
            Sign(
                "(CPU(-| )only build|Device API (cuda|gpu) is not enabled|install the (cuda|"
                "gpu) version of|"
                "(built|compiled) without (CUDA|GPU)|(was not|wasn't) (built|compiled) with (CUDA|"
                "GPU)|GPU "
                "Tree Learner was not enabled|Cannot use GPU because you have installed CPU)",
                Weight.SYMPTOM,
                line=IN_AN_ERROR,
                unless="warn|xformers",
            ),
            Sign(
                "(Specified provider 'CUDAExecutionProvider' is not in available provider names|"
                "not compiled with GPU offload support)",
                Weight.BYSTANDER,
                is_fallback=True,
            ),
            "module 'faiss' has no attribute '(StandardGpuResources|GpuMultipleClonerOptions)'",
            "not available in CPU-only version of bitsandbytes",
            "Please compile with gpu to EnableGpu",
        ),
        is_survivable=True,
    ),
    Cause(
        "no-nvidia-driver",
        "The NVIDIA driver is missing, or is not loaded.",
        fault="environment",
        retry="node",
        remedies=(
            "On a cluster, leave the login node: run inside a job that has a GPU.",
            "In a container, start it with `--gpus all` (Apptainer: `--nv`).",
            "Otherwise install or load the driver, and reboot. After a kernel update it has to be "
            "rebuilt.",
        ),
        signs=(
            "(Found no NVIDIA driver|has no working NVIDIA driver)",
            "couldn't communicate with the NVIDIA driver",
            Sign(
                "(libcuda.so|libcuda.so.1|libnvidia-ml.so.1): cannot open",
                unless="dso_loader|dlerror|library libcudnn",
            ),
            Sign(
                "(NVML Shared Library Not "
                "Found|NVMLError_(DriverNotLoaded|LibraryNotFound)|(error|NVML): Driver Not "
                "Loaded)",
                Weight.SYMPTOM,
            ),
            "(Module nvidia not found|CUDA driver library cannot be found|couldn't find "
            "libnvidia-ml.so|NVIDIA driver is not loaded)",
            Sign("(nvidia-smi: command not found|nvidia-smi: not found)", Weight.BYSTANDER),
            "nvml error: driver not loaded",
            "(CUDA driver is a stub library|CUDA_ERROR_STUB_LIBRARY)",
            "(nvidia.ko because it does not include the required GPU|"
            "NVRM: … is not supported by the NVIDIA # … driver)",
            "(could not insert 'nvidia(|_current)'|The NVIDIA probe routine (was not called|"
            "failed))",
            "(cuda driver can't be loaded|Unable to load the kernel module 'nvidia.ko')",
            "Open nvidia.ko is only ready for use on Data Center GPUs",
        ),
        is_survivable=True,
    ),
    Cause(
        "container-without-gpu",
        "The container was started without the GPU, or has lost it.",
        fault="environment",
        retry="no",
        remedies=(
            "Install the NVIDIA Container Toolkit on the host.",
            "Create the container again with `--gpus all` (podman: `--device nvidia.com/gpu=all`; "
            "Apptainer: `--nv`).",
            "If it worked and then stopped, restart the container: reloading systemd on the host "
            "takes its devices away.",
        ),
        signs=(
            "could not select device driver",
            "(unknown or invalid runtime name|Unknown runtime specified|no runtime for) nvidia",
            "NVIDIA Driver was not detected",
            "Failed to initialize NVML: Unknown Error",
            "(unresolvable CDI devices|failed to discover GPU vendor from CDI|Could not find any "
            "nv (files|libraries|binaries))",
            '(nvidia-container-runtime-hook|nvidia-container-runtime|nvidia-smi)": executable file '
            "not found",
            Sign(
                "nvidia-container-cli: (initialization|device|mount|detection|ldcache|container) "
                "error",
                Weight.SYMPTOM,
            ),
            "nvidia-container-cli: no such file",
            "nvidia-container-cli: initialization error: load library failed",
            "error gathering device information while adding custom device /dev/nvidia…",
            "(WSL environment detected but no adapters were found|Auto-detected mode as 'legacy' … "
            "nvml error: unknown error)",
            "(GPU access blocked by the operating system|CDI device injection failed)",
            "(cannot allocate unhealthy devices nvidia.com|could not start driver service)",
            Sign("(Incompatible platform|Incompatible strategy) detected", amid="NVIDIA"),
        ),
        explains=("no-nvidia-driver", "cuda-init-failed"),
    ),
    Cause(
        "driver-too-old",
        "The NVIDIA driver is older than this build of torch needs.",
        fault="environment",
        retry="node",
        remedies=(
            "Install a build of torch for an older CUDA. `outboard doctor` says which one fits.",
            "Or ask the administrator to update the driver.",
        ),
        signs=(
            "(driver on your system is too old|NVIDIA driver is too old)",
            "(driver version is "
            "insufficient|cudaErrorInsufficientDriver|CUDA_ERROR_INSUFFICIENT_DRIVER)",
            "unsatisfied condition: cuda",
            "(PTX was compiled with an unsupported "
            "toolchain|CUDA_ERROR_UNSUPPORTED_PTX_VERSION|API call is not supported in the "
            "installed CUDA driver)",
            "This container was built for NVIDIA Driver Release",
            Sign("device kernel image is invalid", Weight.SYMPTOM),
            Sign("INTERNAL: Could not find the corresponding function", Weight.SYMPTOM),
            Sign("Unsupported .version #; current version is", amid="(LinkerError|cuLink)"),
            "(cudaErrorCallRequiresNewerDriver|cudaErrorUnsupportedPtxVersion)",
            cuda_error("35|222"),
            Sign(
                "undefined symbol: nvml…",
                Weight.SYMPTOM,
                line=r"Error: |lookup error",
                unless="warn",
            ),
        ),
        explains=("cuda-init-failed",),
    ),
    Cause(
        "driver-library-mismatch",
        "The loaded NVIDIA kernel module and the driver's libraries are different versions.",
        fault="environment",
        retry="node",
        remedies=(
            "Reboot the GPU's host. This usually follows a driver update.",
            "In a container, take the `compat` folder off `LD_LIBRARY_PATH`.",
        ),
        signs=(
            "(Driver/library version mismatch|RM has detected an NVML/RM version mismatch|NVRM: "
            "API mismatch)",
            "system has unsupported display driver / cuda driver combination",
            "forward compatibility was attempted on non supported HW",
            "(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH|CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE|"
            "cudaError(SystemDriverMismatch|CompatNotSupportedOnDevice))",
            "kernel version # does not match DSO version",
            cuda_error("803|804"),
        ),
        explains=("container-without-gpu", "cuda-init-failed", "no-nvidia-driver"),
    ),
    Cause(
        "unsupported-gpu-arch",
        "This build of torch, or of an extension, has no code for this model of GPU.",
        fault="environment",
        retry="no",
        remedies=(
            "Install a build whose `torch.cuda.get_arch_list()` has this GPU. `outboard doctor` "
            "says which.",
            "Rebuild extensions with `TORCH_CUDA_ARCH_LIST` set to this GPU's capability.",
        ),
        signs=(
            "(no kernel image is "
            "available|cudaErrorNoKernelImageForDevice|CUDA_ERROR_NO_BINARY_FOR_GPU)",
            "is not compatible with the current PyTorch installation",
            Sign(
                "(PyTorch no longer supports this GPU|cuda capability supported by this "
                "(library|version of PyTorch))",
                not_amid="of cuda capability 12.1",  # It runs the code for 12.0.
            ),
            "(Unknown CUDA arch|is not defined for option "
            "'gpu-name'|invalid value for --gpu-architecture)",
            "(CUDA error|CUDA runtime error #|Cuda failure): invalid device function",
            "(only supports Ampere GPUs or newer|too old to be supported by the triton GPU "
            "compiler|which no build of torch # supports)",
            Sign("but your GPU has capability # too new", near="No operator found"),
            "(is for sm#…, but was built for sm#|ggml was not compiled with any CUDA arch)",
            "has no device code compatible with CUDA arch",
            Sign(
                "requires device with capability … but your GPU has",
                amid="No operator found for",
                not_amid="(wasn't (build|built) with CUDA support|device=cpu supported)",
            ),
            Sign("only supported on GPUs with compute capability", unless="warn|MXFP4.*default"),
            "is not supported for the current GPU. Minimum capability",
            "(requires .target sm_# or higher|Current CUDA Device does not support bfloat16)",
            "(type fp8e4nv not supported in this architecture|"
            "fp8e4nv data type is not supported on)",
            Sign(
                "(requires|require|required) (|a GPU with |CUDA )compute capability", line="Error: "
            ),
            "(out of resource: shared memory, Required|Cannot select: intrinsic %llvm.nvvm)",
            "(ptxas does not support CC|Unsupported CUDA arch)",
            Sign(
                "was not built with CUDA kernel binaries compatible",
                amid="CUDA_ERROR_INVALID_(HANDLE|PTX)",
            ),
            "(cudaErrorInvalidDeviceFunction|hipErrorNoBinaryForGpu|"
            "HIP error: invalid device function)",
            Sign(
                "(invalid device function|no kernel found to launch)",
                Weight.SYMPTOM,
                line=IN_AN_ERROR,
            ),
            Sign(
                "(Unsupported (|GPU )(compute capability|SM)|"
                "compute capability … (is not supported|or higher "
                "is required)|requires (sm|sm_)# or|(Ampere|Hopper) (|GPUs )or (newer|later))",
                Weight.SYMPTOM,
                line=IN_AN_ERROR,
            ),
            cuda_error("209"),
            Sign("No available kernel. Aborting execution", Weight.SYMPTOM),
            Sign("The minimum required Cuda capability is", is_fallback=True),
            Sign(
                "(Your setup doesn't support bf16|--tf32 requires Ampere|does not support bfloat16|"
                "FP8 (is only supported|execution requires))",
                Weight.BYSTANDER,
                line=IN_AN_ERROR,
            ),
            "(Device compute capability # or higher required|no kernel image available|"
            "no binary for GPU)",
            "(CUBLAS|CUDNN|CUSPARSE)_STATUS_(|NOT_SUPPORTED_)ARCH_MISMATCH",
            "engine plan file is generated on an incompatible device",
            "Could not find compatible tinycudann extension",
            Sign("named symbol not found", Weight.SYMPTOM, line="(?i)error", unless="warn|INFO"),
            "which is not compatible with Paddle installation with arch",
        ),
        is_survivable=True,
    ),
    Cause(
        "cuda-not-supported",
        "The program used a part of CUDA that this GPU or its driver lacks, as old and virtual "
        "GPUs do.",
        fault="environment",
        retry="node",
        remedies=(
            "Use PyTorch's plain allocator: unset `PYTORCH_CUDA_ALLOC_CONF` and "
            "`PYTORCH_ALLOC_CONF`. `expandable_segments` and `cudaMallocAsync` need such parts.",
            "Under WSL or on a virtual GPU, do without pinned and unified memory, paged "
            "optimizers and sharing tensors between processes.",
            "Update the driver. On a virtual GPU, ask the administrator to check its licence and "
            "to enable unified memory.",
        ),
        signs=(
            Sign(
                "(CUDA error|CUDA driver error|CUDA runtime error|Cuda failure|Triton Error CUDA)"
                "(| #): operation not supported",
                unless="global/shared",
            ),
            Sign("(CUDA_ERROR_NOT_SUPPORTED|cudaErrorNotSupported)", unless="warn|NCCL INFO"),
            "(OS call failed or operation not supported on this OS|Error 801: operation not "
            "supported|Error operation not supported at line)",
            Sign(
                "(UVA is not available|not supported on this device)", line=r"(?i)Error: .*(cu|UVA)"
            ),
            "target device or backend do not support efficient",
            Sign(
                "operation not supported",
                Weight.SYMPTOM,
                line=r"(CUDA|\bcu[A-Z]|\bcuda[A-Z]).*operation not supported",
                unless="warn|INFO|global/shared",
            ),
            cuda_error("801"),
            "(device doesn't have valid Grid license|cudaErrorDeviceNotLicensed)",
            "pidfd_getfd: Operation not permitted",
            Sign(
                "CUDA error(| 800): operation not permitted", Weight.SYMPTOM, unless="captur|warn"
            ),
        ),
    ),
    Cause(
        "cuda-init-failed",
        "The driver is there, but CUDA could not start.",
        fault="environment",
        retry="node",
        remedies=(
            "After a suspend, run `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`, or reboot.",
            "Check that /dev/nvidia-uvm exists, and that you may open /dev/nvidia*. `outboard "
            "doctor` tests this.",
        ),
        signs=(
            "(CUDA unknown error|CUDA driver initialization failed)",
            Sign(
                "(cuInit(|0)(| failed| result)|cuInit: INTERNAL: CUDA error: Failed call to "
                "cuInit): "
                "(CUDA_ERROR_UNKNOWN|unknown error|999)",
                unless=r"\((303|34|100)\)",
            ),  # These mean no driver or GPU.
            "(Failed to initialize NVML: Insufficient Permissions|cuda runtime error (30|999): "
            "unknown error)",
            Sign("Unexpected error from cudaGetDeviceCount", Weight.SYMPTOM),
            "cuDevicePrimaryCtxRetain: CUDA_ERROR_UNKNOWN",
            Sign("(999, CUDA_ERROR_UNKNOWN|CUDA error: unknown error)", Weight.BYSTANDER),
            "cudaGetDeviceCount … Error (2: out of memory|304: OS call failed)",
            "cuInit(| 0 failed| results in): CUDA_ERROR_(OUT_OF_MEMORY|OPERATING_SYSTEM|"
            "NOT_INITIALIZED)",
            Sign("failed to initialize CUDA: (unknown error|initialization error|out of memory)"),
            Sign("no supported devices found for platform CUDA", Weight.SYMPTOM),
            Sign("in function ggml_cuda_init at", Weight.SYMPTOM),
            Sign(
                "(unknown error|cudaErrorUnknown|CUDA_ERROR_UNKNOWN)",
                Weight.BYSTANDER,
                line=r"(?i)(error|fail).*cuda.{0,40}(unknown.error|error.?unknown)|cuda (fail|"
                r"error).{0,30}unknown error",
                unless="warn|NCCL|synchroniz",
            ),
            Sign(
                "(Error at driver init|CUDA initialization failure|cudaErrorInitializationError)",
                Weight.SYMPTOM,
                unless="CUDA error: initialization error",  # That is torch's, after a fork.
            ),
            cuda_error("3|999"),
            "(MPS client failed to connect to the MPS control daemon|MPS server is not ready to "
            "accept|remote procedural call between the MPS server|required to create MPS client "
            "have been)",
            "(cuda driver library|cudart|nvcuda) init (failure|err): (3|304|500|999)",
        ),
        explains=("cuda-not-supported",),
    ),
    Cause(
        "fabric-manager-not-ready",
        "This machine's GPUs are joined by NVSwitch, and its Fabric Manager is not running.",
        fault="environment",
        retry="node",
        remedies=(
            "Ask the administrator to run `systemctl start nvidia-fabricmanager`, at exactly the "
            "driver's version.",
        ),
        signs=(
            "system not yet initialized",
            "(cudaErrorSystemNotReady|CUDA_ERROR_SYSTEM_NOT_READY)",
            "(fabric manager NVIDIA GPU driver interface version|Failed to start NVIDIA fabric "
            "manager)",
            cuda_error("802"),
            "Failed to bind NVLink SHARP NVLS Multicast memory",
        ),
        explains=("cuda-init-failed",),
    ),
)
