"""Running out of memory, or into a limit of the system."""

from outboard.explain.causes.base import Cause, Sign, Weight

# torchrun's summary also lists the ranks that it killed itself, after another had failed.
_KILLED_BY_LAUNCHER = "(forcefully exiting via|first observed failure … exitcode: 1 pid)"

_CHECK_OTHERS = (
    "If it failed at the very start, others may hold the memory. `outboard gpus` shows who."
)

CAUSES = (
    Cause(
        "cuda-oom",
        "The GPU ran out of memory.",
        fault="code",
        retry="no",
        remedies=(
            "Use a smaller batch, and accumulate gradients over several to keep its effect.",
            "Train in bf16 under autocast, and use activation checkpointing.",
            "If the weights and the optimizer alone fill the GPU, shard them with FSDP, or use a "
            "larger GPU.",
            "examples/train_distributed.py shows these: --accumulate, --mixed-precision, "
            "--checkpoint-activations and --strategy fsdp.",
            "Drop tensors that are kept between steps: log `loss.item()`, and evaluate under "
            "`torch.no_grad()`.",
            _CHECK_OTHERS,
        ),
        signs=(
            Sign("(CUDA|HIP) out of memory", unless="more than 1EB"),
            Sign(
                "(CUDA|HIP) (error|failure|runtime error|failed with error)(| #)(| code #) out of "
                "memory",
                unless=r"failed to alloc\w* .* from device|cuda_driver\.cc.* failed to allocate",
            ),
            "(cudaErrorMemoryAllocation|cudaMalloc failed out of memory|out of memory, cuda "
            "error|CUDA driver error: out of memory)",
            "(OutOfMemoryError|RuntimeError): Allocation on device",
            "OOM when allocating tensor",
            "(Dst tensor is not initialized|ResourceExhaustedError … failed to allocate memory)",
            "(No executable batch size found|cuMemAlloc failed: out of memory)",
            Sign("CUDA_ERROR_OUT_OF_MEMORY", line=r"\wError: "),
            "cudaGetDeviceCount … Error 2: out of memory",
            "RESOURCE_EXHAUSTED: (Out of memory|Failed to allocate request)",
            "cupy.cuda.memory.OutOfMemoryError",
            Sign("Failed to CUDA (calloc|malloc)(| async) # bytes", Weight.SYMPTOM),
            "No available memory for the cache blocks",
            Sign("(CUBLAS|CUDNN|CUSOLVER|CUSPARSE)_STATUS_ALLOC_FAILED", Weight.BYSTANDER),
            "Out of memory allocating # bytes",
        ),
        is_survivable=True,
        only_without_figures=(_CHECK_OTHERS,),
    ),
    Cause(
        "gpu-held-by-others",
        "Other processes hold the GPU.",
        fault="environment",
        retry="yes",
        remedies=(
            "Run `outboard gpus` to see who holds each GPU, and which ones work.",
            "Use a free GPU from your allocation. `outboard watch --retry -- COMMAND` finds one.",
            "If the holder is an old job of yours, `outboard gpus --free-mine` ends it. Otherwise "
            "ask its owner.",
        ),
        signs=(
            "(device|devices|device s) (is/are|are|is) busy or unavailable",
            "(cudaErrorDevicesUnavailable|CUDA_ERROR_DEVICE_UNAVAILABLE|CUDA_ERROR_DEVICE_ALREADY_IN_USE)",
            "exclusive-thread device already in use",
            "Free memory on device … on startup is less than desired",
        ),
        explains=("cuda-oom",),
        is_of_one_gpu=True,
    ),
    Cause(
        "host-oom-kill",
        "The machine, or the job, ran out of ordinary memory (RAM, not the GPU's).",
        fault="environment",
        retry="no",
        remedies=(
            "Ask the scheduler or the container for more RAM.",
            "Use fewer DataLoader workers, and load weights and data once for each node, not for "
            "each rank.",
            "A bare SIGKILL makes this likely, not certain. `dmesg`, `sacct` or `qstat -xf` can "
            "confirm it.",
        ),
        signs=(
            "Detected # oom(-| )kill (event|events|event s)",
            Sign("OOMKilled", unless=r"OOMKilled\W+false"),
            "(Out of memory: Kill|Out of memory: Killed) process",
            "(invoked oom-killer|oom-kill:constraint|Memory cgroup out of memory|cgroup "
            "out-of-memory handler)",
            "srun: error: … Out Of Memory",
            "(Exceeded (job|step) memory limit|TERM_MEMLIMIT|job killed: (mem|vmem|pmem)|Cgroup "
            "(mem|memsw) limit exceeded)",
            "DefaultCPUAllocator: (can't allocate memory|not enough memory)",
            "killed due to the node running low on memory",
            "(Job|Step) # exceeded (|virtual )memory limit",
            Sign("(OUT_OF_MEMORY|OUT_OF_ME+)", line=r"(^|[\s=|])OUT_OF_ME(MORY\b|\+)"),
            Sign(
                "(MemoryError|ArrayMemoryError|std::bad_alloc)",
                Weight.SYMPTOM,
                line=r"^(numpy\S+)?MemoryError(:|$)|std::bad_alloc",
                unless="cuda|rmm",
            ),
            Sign("unable to mmap # bytes … Cannot allocate memory", Weight.SYMPTOM),
            Sign(
                "(OSError: [Errno 12] Cannot allocate memory|The paging file is too small)",
                Weight.SYMPTOM,
            ),
            Sign("killed by signal: Killed", near=r"\A(?![\s\S]*Exception ignored)"),
            Sign("killed by signal: Killed", Weight.SYMPTOM),
            Sign(
                "(exitcode|exit code|return code|exit status|exited with code|with code) (-9|137)",
                Weight.SYMPTOM,
                unless="exitcode +:",
            ),
            Sign("(exitcode : -9|Signal 9 SIGKILL)", Weight.SYMPTOM, not_amid=_KILLED_BY_LAUNCHER),
            Sign(
                "(signal SIGKILL|Signals.SIGKILL: 9|(on|from|with|by|Killed) signal 9)",
                Weight.SYMPTOM,
                unless="closing signal|Sending",
            ),
            Sign(
                "Killed",
                Weight.SYMPTOM,
                line=r"^Killed$|\d+ Killed\s|task[s ][\d ,-]+: Killed|\bkilled +python|\] ?Killed$",
                not_amid="(code 1. Forcefully terminating|Received sigquit from a child)",
            ),
        ),
    ),
    Cause(
        "shm-too-small",
        "Shared memory (/dev/shm) is too small.",
        fault="environment",
        retry="no",
        remedies=(
            "Start the container with `--shm-size=8g` or `--ipc=host`. In Kubernetes, mount a "
            "memory-backed volume on /dev/shm.",
            "Until then, use fewer DataLoader workers, or `num_workers=0`.",
        ),
        signs=(
            "(insufficient shared memory|out of shared memory|unable to allocate shared memory)",
            "killed by signal: Bus error",
            "Error while creating shared memory segment",
            Sign(
                "(unable to write to file|unable to open shared memory object|unable to resize "
                "file) </torch",
                unless="open files|No such file|Permission",
            ),
            "(failed to extend|Could not create) /dev/shm",
            "(posix_fallocate failed|Couldn't open shared file mapping)",
            Sign(
                "No space left on device",
                near=r"/dev/shm|/torch_\d|_share_f|_new_shared|SemLock|shm_open|shm\.cc|shmutils",
            ),
            Sign(
                "((exitcode|exit code|return code) -7|Signal 7 (SIGBUS|Bus error)|signal SIGBUS|"
                "Signal: Bus error|Bus error core dumped|Caught signal 7|"
                "Fatal Python error: Bus error)",
                Weight.SYMPTOM,
            ),
        ),
        explains=("disk-full",),
    ),
    Cause(
        "too-many-open-files",
        "The process reached its limit of open files.",
        fault="environment",
        retry="no",
        remedies=(
            "Raise it inside the job: `ulimit -n 65536`.",
            "Do not keep tensors that DataLoader workers made. Keep their `.clone()`.",
        ),
        signs=(
            "Too many open files",
            "received 0 items of ancdata",
        ),
    ),
    Cause(
        "memlock-limit",
        "The network card could not lock enough memory.",
        fault="environment",
        retry="no",
        remedies=(
            "Run `ulimit -l unlimited` inside the job. Start a container with `--ulimit "
            "memlock=-1`.",
        ),
        signs=(
            Sign(
                "ibv_(reg_mr|reg_mr_iova2|reg_dmabuf_mr|create_cq|create_qp) failed",
                unless="Invalid argument|Bad address|not supported",
            ),
            Sign("RLIMIT_MEMLOCK is # bytes", Weight.BYSTANDER, amid="unhandled system error"),
            "(ibv_(reg_mr|create_cq|create_qp)|fi_mr_reg|Unable to register memory) … "
            "Cannot allocate memory",
            "(Please set max locked memory|unable to register … memlock limit)",
        ),
        explains=("rdma-error",),
    ),
    Cause(
        "disk-full",
        "A disk is full, or your quota is used up.",
        fault="environment",
        retry="no",
        remedies=(
            "Check with `df -h` and `quota`. Move checkpoints and caches (`HF_HOME`, `TMPDIR`) to "
            "a larger disk.",
            "Do not trust the last file that was written.",
        ),
        signs=(
            Sign("No space left on device", unless="inotify"),
            "(Disk quota exceeded|not enough space on the disk)",
            "PytorchStreamWriter failed writing file",
            "enforce fail at inline_container.cc:# unexpected pos",
            Sign("Not enough (free|disk) space", line="Error"),
        ),
    ),
)
