"""Faults of the installation, the driver or the container."""

from outboard.explain.causes.base import Cause, Sign, Weight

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
            "No CUDA GPUs are available",
            "(no CUDA-capable device is detected|cudaErrorNoDevice)",
            Sign("CUDA_ERROR_NO_DEVICE", unless="cuInit"),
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
        ),
        weight=Weight.SYMPTOM,
        is_survivable=True,
        is_of_one_gpu=True,
    ),
    Cause(
        "cpu-only-torch",
        "This torch was built without CUDA.",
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
                "nvidia-container-cli: (initialization|device|mount|detection) error",
                Weight.SYMPTOM,
            ),
            "nvidia-container-cli: no such file",
            "nvidia-container-cli: initialization error: load library failed",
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
            "(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH|CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE|cudaError(SystemDriverMismatch|CompatNotSupportedOnDevice))",
            "kernel version # does not match DSO version",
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
            "(PyTorch no longer supports this GPU|cuda capability supported by this "
            "(library|version of PyTorch))",
            "(Unknown CUDA arch|is not defined for option "
            "'gpu-name'|invalid value for --gpu-architecture)",
            "(CUDA error|CUDA runtime error #|Cuda failure): invalid device function",
            "(only supports Ampere GPUs or newer|too old to be supported by the triton GPU "
            "compiler|which no build of torch # supports)",
            Sign("but your GPU has capability # too new", near="No operator found"),
        ),
        is_survivable=True,
    ),
    Cause(
        "cuda-library-conflict",
        "A CUDA library is missing, or one from another installation was loaded.",
        fault="environment",
        retry="no",
        remedies=(
            "Take other copies of CUDA, cuDNN and NCCL off `LD_LIBRARY_PATH`, and unload their "
            "modules. torch brings its own.",
            "If it goes on, make a new environment, with every package built for one version of "
            "CUDA.",
        ),
        signs=(
            Sign(
                "undefined symbol: "
                "(nccl|__nvJitLink|cublas|cudnn|cuda|cupti|cusparse|nvshmem|_ZN#cudnn)…",
                unless="dlerror|NCCL INFO",
            ),
            Sign(
                "lib(cudnn|cublas|cudart|nccl|cusparse|cusolver"
                "|cufft|curand|cupti|nvrtc|nvJitLink|nvshmem)…: cannot open shared object",
                unless="dso_loader|dlerror|NCCL INFO|libnccl-(net|tuner|profiler|env)|Warning|"
                "providers_tensorrt",
            ),
            "(cuDNN version incompatibility|Loaded runtime CuDNN "
            "library|CUDNN_STATUS_(|SUBLIBRARY_)VERSION_MISMATCH)",
            "(Could not load library (lib|)cudnn|Could not locate cudnn|Unable to load any of "
            "libcudnn)…",
            "version lib(cublas|cublasLt|cusparse|cusolver|cufft|nccl|nvJitLink|cudnn…|cudart)"
            ".so.# not (defined|found)",
            "Error loading … (cudnn|cublas|cusparse|cufft|nvrtc)… dll or one of its dependencies",
            "Library (libcublas|libcudnn|cublas|cudnn)… is not found or cannot be loaded",
            "(were compiled with different CUDA(| major) versions|libcublas.so… not found in the "
            "system path)",
        ),
        is_survivable=True,
    ),
    Cause(
        "cuda-toolkit-mismatch",
        "Building an extension needs a CUDA toolkit that matches torch, and found none or another.",
        fault="environment",
        retry="no",
        remedies=(
            "Install or load the toolkit of the version in `torch.version.cuda`, and set "
            "`CUDA_HOME` to it.",
            "Or install a prebuilt wheel of the extension. torch itself needs no toolkit.",
        ),
        signs=(
            "The detected CUDA version # mismatches",
            "(CUDA_HOME environment variable is not set|CUDA_HOME does not exist)",
            Sign(
                "Installed CUDA version # does not match the version torch was compiled with",
                not_amid="since the APIs are compatible",
            ),
            "Unsupported gpu architecture",  # nvcc's words: the toolkit is too old or too new.
            "fatal error: (cuda|cuda_runtime|cuda_runtime_api|cusparse|cublas_v2).h: No such file",
            Sign("is only supported on CUDA # and above", line="Error: "),
            "version of Cuda that does not match the version used to compile Pytorch",
            Sign(
                "(No such file or directory: …/bin/nvcc|nvcc: (|command )not found|nvcc was not "
                "found)",
                Weight.SYMPTOM,
            ),
        ),
        is_survivable=True,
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
            "(cuInit(|0)(| failed| result)|cuInit: INTERNAL: CUDA error: Failed call to cuInit): "
            "(CUDA_ERROR_UNKNOWN|unknown error|999)",
            "(Failed to initialize NVML: Insufficient Permissions|cuda runtime error (30|999): "
            "unknown error)",
            Sign("Unexpected error from cudaGetDeviceCount", Weight.SYMPTOM),
            "cuDevicePrimaryCtxRetain: CUDA_ERROR_UNKNOWN",
            Sign("(999, CUDA_ERROR_UNKNOWN|CUDA error: unknown error)", Weight.BYSTANDER),
        ),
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
        ),
        explains=("cuda-init-failed",),
    ),
    Cause(
        "nccl-not-built",
        "This torch has no NCCL.",
        fault="environment",
        retry="no",
        remedies=(
            'On Windows, macOS and CPU builds, use `backend="gloo"`. On Linux with GPUs, install a '
            "CUDA build of torch.",
        ),
        signs=(
            "Distributed package doesn't have NCCL built in",
            Sign(
                "(NCCL support is not compiled|PyTorch is not compiled with NCCL support)",
                unless="Warning: PyTorch",
            ),
        ),
    ),
    Cause(
        "wrong-python-env",
        "The job ran in a Python environment that does not have torch.",
        fault="environment",
        retry="no",
        remedies=(
            'Activate the environment inside the job script. For conda, first run `source "$(conda '
            'info --base)/etc/profile.d/conda.sh"`.',
            "Print `which python` there, to see which one it got.",
        ),
        signs=(
            Sign("No module named 'torch'", unless=r"named .?torch[._-]"),
            "(torchrun|conda|accelerate|deepspeed|python|python3): (command not found|not found|No "
            "such file or directory)",
            "command not found: (torchrun|conda|python)",
            "'(torchrun|conda)' is not recognized as",
            "conda: error: argument COMMAND: invalid choice: 'activate'",
            Sign("activate: No such file or directory", line=r"line \d+: "),
            "(Run 'conda init' before 'conda activate'|shell has not been properly configured to "
            "use 'conda activate')",
            "(EnvironmentNameNotFound|Could not find conda environment|bin/activate: No such file "
            "or directory)",
            Sign("torchrun", line=r"^\S+: \S+ \d+: torchrun\W"),
        ),
        is_survivable=True,
    ),
)
