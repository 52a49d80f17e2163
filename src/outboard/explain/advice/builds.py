"""Advice for builds that do not fit the GPU or its driver."""

from outboard.explain.causes.base import Advice

_LAST_FOR_OLD_CARDS = '"torch<2.15"'
_INSTALL = "pip install --force-reinstall {} --index-url https://download.pytorch.org/whl/{}"
_REBUILD = "Then rebuild compiled extensions, with `TORCH_CUDA_ARCH_LIST` unset, on this machine."

ADVICE = (
    Advice(
        "unsupported-gpu-arch",
        "If the GPU has no bf16",
        "(Bfloat16 is only supported on GPUs|does not support bfloat16|doesn't support bf16|"
        "bf16' requires .target)",
        ("Use float16 (vLLM: `--dtype half`), or a GPU of the Ampere generation or later.",),
        is_whole=True,
        summary="This GPU is too old for bf16.",
    ),
    Advice(
        "unsupported-gpu-arch",
        "If the GPU is too old for FlashAttention",
        "only supports Ampere GPUs or newer",
        (
            'Use PyTorch\'s own attention, as with `attn_implementation="sdpa"`, or a newer GPU. '
            "No build of FlashAttention 2 runs on this one.",
        ),
        is_whole=True,
    ),
    Advice(
        "unsupported-gpu-arch",
        "If attention finds no kernel",
        "No available kernel. Aborting",
        (
            "Allow `SDPBackend.MATH` wherever the program limits the kernels of attention, or give "
            "it float16. The warnings above say why each kernel was refused.",
        ),
        is_whole=True,
        summary="None of the attention kernels that the program allows runs this input on this "
        "GPU.",
    ),
    Advice(
        "unsupported-gpu-arch",
        "If the GPU is too old for a number format",
        "(Minimum capability|fp8e4nv|(requires|require|required) (|a GPU with |CUDA )compute "
        "capability)",
        ("Use a model in a format that this GPU has, such as float16, or a newer GPU.",),
        is_whole=True,
        summary="This GPU is too old for a kernel or a number format that the program uses.",
    ),
    Advice(
        "unsupported-gpu-arch",
        "If a Triton kernel needs more shared memory",
        "out of resource: shared memory … Hardware limit: #",
        ("Lower the kernel's block sizes or `num_stages`, until it needs at most {number} bytes.",),
        is_whole=True,
        summary="A Triton kernel needs more shared memory than this model of GPU has.",
    ),
    Advice(
        "unsupported-gpu-arch",
        "Under llama.cpp or Ollama",
        "ggml",
        (
            "Build it on this machine with `-DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=native`, in "
            "an empty folder and with a toolkit that knows this GPU. Update a packaged one.",
        ),
        is_whole=True,
        summary="This build of llama.cpp has no code for this model of GPU.",
    ),
    Advice(
        "unsupported-gpu-arch",
        "Under xformers",
        "(No operator found for|fmha_cutlass|but was built for sm)",
        (
            "Turn xformers off, so that PyTorch's own attention is used.",
            "Or install the xformers made for this torch, or build it on this machine with "
            "`TORCH_CUDA_ARCH_LIST` set to this GPU's capability.",
        ),
        is_whole=True,
    ),
    Advice(
        "unsupported-gpu-arch",
        "On a Blackwell GPU",
        "(with CUDA capability sm_|Value 'sm_|of cuda capability)(100|103|110|120|121)",
        (
            "This GPU is sm_{number}, which builds for CUDA 12.8 and later have. Run "
            f"`{_INSTALL.format('torch', 'cu130')}`. With a driver before 580, use `cu128`.",
            _REBUILD,
        ),
        not_amid="(jaxlib|XlaRuntimeError)",
        is_whole=True,
    ),
    Advice(
        "unsupported-gpu-arch",
        "On a GPU from Turing to Hopper",
        "(with CUDA capability sm_|Value 'sm_|of cuda capability)(75|80|86|89|90)",
        (
            "This GPU is sm_{number}, and this torch is older than it. Run "
            f"`{_INSTALL.format('torch', 'cu126')}`.",
            _REBUILD,
        ),
        not_amid="(jaxlib|XlaRuntimeError)",
        is_whole=True,
    ),
    Advice(
        "unsupported-gpu-arch",
        "On a GPU from Maxwell to Volta",
        "(with CUDA capability sm_|of cuda capability)(50|52|60|61|70)",
        (
            "This GPU is sm_{number}, which builds for CUDA 12.8 and later have dropped. Run "
            f"`{_INSTALL.format(_LAST_FOR_OLD_CARDS, 'cu126')}`.",
            _REBUILD,
        ),
        is_whole=True,
    ),
    Advice(
        "unsupported-gpu-arch",
        "On a Kepler GPU",
        "(with CUDA capability sm_|of cuda capability)(30|35|37)",
        ("This GPU is sm_{number}, which no current build of torch has. Use a newer one.",),
        is_whole=True,
    ),
    Advice(
        "cpu-only-torch",
        "Under JAX",
        "(jaxlib|registered platform with name)",
        ('Remove `jax` and `jaxlib`, and run `pip install -U "jax[cuda12]"`, on Linux.',),
        not_amid="Torch not compiled",
        is_whole=True,
        summary="This JAX has no working CUDA part.",
    ),
    Advice(
        "no-visible-gpu",
        "Under JAX",
        "(No GPU/TPU found|instances of gpu are present|Unknown backend (cuda|gpu))",
        ('Install JAX with its CUDA part: `pip install -U "jax[cuda12]"`.',),
    ),
    Advice(
        "no-visible-gpu",
        "Under Ray",
        "(RayTaskError|ray/_private|ray._raylet)",
        ("Give the task or actor `num_gpus=1`, or `use_gpu=True`: Ray hides GPUs from the rest.",),
    ),
    Advice(
        "no-nvidia-driver",
        "If the driver does not support the GPU",
        "(does not include the required GPU|only ready for use on Data Center|"
        "NVRM: … is not supported by the NVIDIA)",
        (
            "Install a driver that lists this GPU. The open kernel modules need Turing or newer, "
            "and older GPUs need the proprietary ones, of a legacy branch.",
        ),
        is_whole=True,
        summary="The installed NVIDIA driver does not support this GPU.",
    ),
    Advice(
        "no-visible-gpu",
        "If `nvidia-smi` finds none",
        "No devices (|were )found",
        (
            "Check that the job or the container was given a GPU, and create the container again "
            "with one. On the host itself, `dmesg | grep NVRM` says why the driver found none.",
        ),
    ),
    Advice(
        "driver-too-old",
        "If a kernel is newer than the driver",
        "(unsupported toolchain|UNSUPPORTED_PTX_VERSION)",
        (
            "Update the driver, or use a build of this program, and an `nvcc` or `ptxas`, for a "
            "CUDA no newer than the one that `nvidia-smi` shows.",
        ),
        is_whole=True,
        summary="The NVIDIA driver is older than the CUDA that compiled this program's kernels.",
    ),
    Advice(
        "container-without-gpu",
        "If the host has no such device",
        "adding custom device",
        (
            "Run `nvidia-smi` on the host: it makes /dev/nvidia* if the driver is loaded. Then use "
            "`--gpus all` in place of `--device`.",
        ),
    ),
    Advice(
        "cuda-init-failed",
        "If it is out of memory at the start",
        "(cudaGetDeviceCount … Error 2|cuInit: CUDA_ERROR_OUT_OF_MEMORY)",
        (
            "Show it fewer GPUs, as with `CUDA_VISIBLE_DEVICES=0`. Under WSL, run `wsl --update` "
            "and update Windows's driver.",
            "Lift any limit on address space: `ulimit -v unlimited`. CUDA reserves a great deal.",
        ),
    ),
    Advice(
        "cuda-not-supported",
        "Under ComfyUI",
        "comfy",
        ("Start it with `--disable-cuda-malloc`.",),
    ),
    Advice(
        "cuda-not-supported",
        "If a container forbids sharing a tensor",
        "pidfd_getfd",
        ("Turn `expandable_segments` off, or start the container with `--cap-add SYS_PTRACE`.",),
        is_whole=True,
        summary="This container does not let one process take another's CUDA memory.",
    ),
    Advice(
        "cuda-init-failed",
        "Under MPS",
        "(MPS client|MPS server)",
        (
            "Restart `nvidia-cuda-mps-control`, as this user and with this "
            "`CUDA_MPS_PIPE_DIRECTORY`, or stop it.",
        ),
    ),
    Advice(
        "no-nvidia-driver",
        "Under Secure Boot",
        "Key was rejected by service",
        ("Enrol the module's key with `mokutil`, or install the distribution's signed modules.",),
    ),
    Advice(
        "cpu-only-torch",
        "Under ONNX Runtime",
        "is not in available provider names",
        ("Remove both `onnxruntime` and `onnxruntime-gpu`, and then install only the second.",),
        is_whole=True,
    ),
    Advice(
        "cpu-only-torch",
        "Under llama.cpp",
        "not compiled with GPU offload",
        ("Build it with `-DGGML_CUDA=ON`, which `pip install` takes in `CMAKE_ARGS`.",),
        is_whole=True,
    ),
    Advice(
        "unsupported-gpu-arch",
        "Under TensorRT",
        "(engine plan file is generated on|supported by this TensorRT)",
        ("Build the engine again on this GPU, with a TensorRT that supports it.",),
        is_whole=True,
    ),
    Advice(
        "unsupported-gpu-arch",
        "If a kernel asks for a generation of GPU",
        "(or higher|or newer|only supported on|only supports|requires … (Hopper|Blackwell|Ampere)|"
        "is_sm#|kernel is not available)",
        (
            "Turn that kernel or number format off, as by choosing another attention backend or "
            "float16, or use a GPU of the generation that the error names.",
        ),
        not_amid="no kernel image",
    ),
)
