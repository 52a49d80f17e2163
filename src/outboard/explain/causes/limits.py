"""Running out of memory, or into a limit of the system."""

from outboard.explain.causes.base import EXITED, IN_AN_ERROR, Cause, Sign, Weight, cuda_error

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
            "larger GPU. On several nodes, use FSDP across them and tensor parallelism only within "
            "one.",
            "examples/train_distributed.py shows these: --accumulate, --mixed-precision, "
            "--checkpoint-activations and --strategy fsdp.",
            "Drop tensors that are kept between steps: log `loss.item()`, and evaluate under "
            "`torch.no_grad()`. `torch.cuda.memory_summary()` at each step shows whether use "
            "grows.",
            "In a notebook, `del` the last run's model and optimizer, or restart the kernel. "
            "`torch.cuda.empty_cache()` alone does not help: PyTorch does that before it fails.",
            _CHECK_OTHERS,
        ),
        signs=(
            Sign("(CUDA|HIP) out of memory", unless="more than 1EB"),
            Sign(
                "(CUDA|HIP) (error|failure|runtime error|failed with error)(| #)(| code #) out of "
                "memory",
                unless=r"failed to alloc\w* .* from device|cuda_driver\.cc.* failed to allocate|"
                "cuInit",
            ),
            "(cudaErrorMemoryAllocation|cudaMalloc failed out of memory|out of memory, cuda "
            "error|CUDA driver error: out of memory)",
            "(OutOfMemoryError|RuntimeError): Allocation on device",
            "OOM when allocating tensor",
            "(Dst tensor is not initialized|ResourceExhaustedError … failed to allocate memory)",
            "(No executable batch size found|cuMemAlloc failed: out of memory)",
            Sign("CUDA_ERROR_OUT_OF_MEMORY", line=r"\wError: ", unless="cuInit"),
            "RESOURCE_EXHAUSTED: (Out of memory|Failed to allocate request)",
            "cupy.cuda.memory.OutOfMemoryError",
            Sign("Failed to CUDA (calloc|malloc)(| async) # bytes", Weight.SYMPTOM),
            "No available memory for the cache blocks",
            Sign("(CUBLAS|CUDNN|CUSOLVER|CUSPARSE)_STATUS_ALLOC_FAILED", Weight.BYSTANDER),
            "Out of memory allocating # bytes",
            "(tokens that can be stored in|is larger than the available) KV cache",
            "Not enough memory. Please try to increase --mem-fraction-static",
            "(Some modules are dispatched on the CPU or the disk|"
            "offload the whole model to the disk)",
            Sign(
                "((failed|unable) to allocate ((CUDA|ROCm|Vulkan|SYCL)#|backend) buffer|"
                "failed to allocate buffer for kv cache)",
            ),
            Sign("(CUDA error # at … out of memory|Error out of memory at line)"),
            "(cudaGetLastError|cudaMalloc…|cuMemCreate…|cuModuleLoad…) failed: out of memory",
            "(Out of memory while trying to allocate|RESOURCE_EXHAUSTED: Failed to load in-memory)",
            "RESOURCE_EXHAUSTED: … (Out of memory|CUDA_ERROR_OUT_OF_MEMORY|"
            "failed to allocate memory)",
            "(Triton Error [CUDA]: out of memory|CUDA Error: out of memory at)",
            Sign(
                "(Failed to allocate memory for requested buffer|"
                "Allocation on device # would exceed)",
                line="(?i)error|fail",
            ),
            Sign("Allocator GPU_#_bfc ran out of memory", Weight.BYSTANDER, unless="not a failure"),
            "(MPS backend|XPU|NPU) out of memory",
            "(Error Code 2: OutOfMemory|ErrorOutOfDeviceMemory|hipErrorOutOfMemory|Out of memory "
            "error on GPU)",
            # Every wrapper of CUDA has its own way to say so.
            Sign(
                "(out of memory|out of (GPU|CUDA|device|video) memory|OutOfMemory)",
                Weight.SYMPTOM,
                line=r"(?i)^(?=.*(error|fail|exception))(?=.*(cuda|\bcu[A-Z]|gpu|vram|\bTRT\b))",
                unless=r"more than 1EB|warn|from device|cuda_(driver|executor)\.cc|pinned|"
                r"MallocHost|"
                r"cudaGetDeviceCount|cuInit|initialize CUDA|may |might |possibl|likely|\?|"
                r"Killed process",
            ),
            Sign(
                "(Insufficient|not enough) (|free |available )(VRAM|GPU memory|video memory|"
                "GPU video "
                "memory|GPU RAM|device memory|CUDA memory|memory on the GPU)",
                Weight.SYMPTOM,
                line=IN_AN_ERROR,
                unless=r"\?",
            ),
            cuda_error("2"),
            "(Could not allocate tensor with # bytes|failed to allocate # bytes of device memory|"
            "unable to allocate CUDA buffer)",
            Sign(
                "(cudaMalloc|cuMemAlloc|hipMalloc) (failed|error)",
                Weight.SYMPTOM,
                unless="warn|retry",
            ),
            Sign(
                "(ResourceExhaustedError|RESOURCE_EXHAUSTED: … (Failed to allocate|"
                "Error allocating device))",
                Weight.SYMPTOM,
                line=r"ResourceExhaustedError: +(Graph|\{\{|\d root|OOM)|RESOURCE_EXHAUSTED: ",
            ),
            Sign("(exceeds allowed memory|would exceed allowed memory)", line=IN_AN_ERROR),
            Sign("Invalid buffer size: #…", line=r"RuntimeError: Invalid buffer size: [\d.]+ Gi?B"),
            "(Device memory allocation of size # failed|failed to allocate compute (|pp |tg "
            ")buffers)",
            "kIOGPUCommandBufferCallbackErrorOutOfMemory",
            # Where NVML is out of reach, as on a MIG slice, torch trips while it words the error.
            "NVML_SUCCESS == r INTERNAL ASSERT FAILED at … CUDACachingAllocator.cpp",
            # TensorFlow then asks for less, so this counts only where something else fails for it.
            Sign(
                "bytes from device: CUDA_ERROR_OUT_OF_MEMORY",
                Weight.SYMPTOM,
                amid="((CUBLAS|CUDNN)_STATUS|Horovod has been shut down)",
            ),
        ),
        is_survivable=True,
        explains=("cuda-library-error",),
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
            "Memory that stays in use after a run belongs to a process that still lives, such as a "
            "notebook's kernel. End it, or there `del` the tensors and call "
            "`torch.cuda.empty_cache()`. If no holder shows, restart the container that ran it.",
        ),
        signs=(
            "(device|devices|device s) (is/are|are|is) busy or unavailable",
            "(cudaErrorDevicesUnavailable|CUDA_ERROR_DEVICE_UNAVAILABLE|"
            "CUDA_ERROR_DEVICE_ALREADY_IN_USE)",
            "exclusive-thread device already in use",
            "Free memory on device … on startup is less than desired",
            "The memory capacity is unbalanced. Some GPUs may be occupied",
            "Error in memory profiling. Initial free memory",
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
            "Ask the scheduler or the container for more RAM: `outboard job new --ram SIZE`, or "
            "Slurm's `--mem`.",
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
                f"({EXITED}|error code) (-9|137|247)",
                Weight.SYMPTOM,
                unless="exitcode +:|Exit_status ?= ?-",
            ),
            Sign("(exitcode : -9|Signal 9 SIGKILL)", Weight.SYMPTOM, not_amid=_KILLED_BY_LAUNCHER),
            Sign(
                "(signal SIGKILL|Signals.SIGKILL: 9|WTERMSIG 9|(on|from|with|by|Killed) signal 9)",
                Weight.SYMPTOM,
                unless="closing signal|Sending",
            ),
            Sign(
                "Killed",
                Weight.SYMPTOM,
                line=r"^Killed(: 9)?$|\d+ Killed\s|task[s ][\d ,-]+: Killed|\bkilled +python|"
                r"\] ?Killed$|^zsh: killed |^\[\d+\]\+? +(\d+ )?[Kk]illed  ",
                not_amid="(code 1. Forcefully terminating|Received sigquit from a child)",
            ),
            "(Torch: not enough memory: you tried to allocate|model requires more system memory)",
            "(killed due to memory pressure|RayOutOfMemoryError: More than)",
            Sign("Exit_status=-(26|27)", line="Exit_status"),  # PBS's codes for its memory limits.
            Sign(
                "(failed to allocate CPU buffer|unable to allocate (CPU|CUDA_Host) buffer|"
                "runner process "
                "(has terminated|no longer running): (|-1 )signal: killed)",
                Weight.SYMPTOM,
            ),
            Sign(
                "(A worker died or was killed while executing|Worker unexpectedly exits with a "
                "connection error code)",
                Weight.BYSTANDER,
            ),
            "(crashed after using all available RAM|tried to allocate more memory than is "
            "available)",
            Sign(
                "(Cannot allocate memory|Failed to allocate memory|"
                "memory allocation of # bytes failed)",
                Weight.BYSTANDER,
                line=r"(OS|Runtime|Memory)Error: |fork: |os error 12|^memory allocation",
                unless="cuda|gpu|ibv_|NCCL|static TLS",
            ),
            Sign("exit codes of the workers are SIGKILL", Weight.BYSTANDER),
            "(ray.exceptions.OutOfMemoryError|ObjectStoreFullError: )",
            Sign(
                "(The actor died unexpectedly before finishing|"
                "worker died unexpectedly while executing)",
                Weight.BYSTANDER,
                not_amid="(node has died|killed by `ray.kill`|error raised in its creation task|"
                "all references to the actor)",
            ),
            "ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate",
            "(The node was low on resource: memory|model is too large for system memory)",
        ),
        explains=("loader-worker-died", "job-hung"),
        last_words="^(已杀死|Getötet|Processus arrêté|強制終了)$",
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
                f"({EXITED}(-7|135|249)|Signal 7 (SIGBUS|Bus error)|signal SIGBUS|Signals.SIGBUS|"
                "Signal: Bus error|Bus error core dumped|Caught signal 7|"
                "Fatal Python error: Bus error)",
                Weight.SYMPTOM,
                unless="Exit_status ?= ?-",
            ),
            Sign("Error while attaching to shared memory segment", Weight.SYMPTOM),
        ),
        explains=("disk-full", "loader-worker-died"),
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
            "filedescriptor out of range in select",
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
            "OutOfDiskError: Local disk is full",
            "(database or disk is full|ephemeral local storage usage exceeds|The node was low on "
            "resource: ephemeral-storage)",
        ),
    ),
    Cause(
        "filesystem-error",
        "A disk or a shared filesystem failed to read or write.",
        fault="environment",
        retry="node",
        remedies=(
            "Run it again from the last checkpoint: on a shared filesystem this often passes. Do "
            "not trust the last file that was written.",
            "If it comes back, give the administrator the path, the node and the time.",
            "Keep caches and many small files on the node's own disk: set `TMPDIR`, "
            "`TRITON_CACHE_DIR` and `HF_DATASETS_CACHE`.",
        ),
        signs=(
            # A terminal that has gone gives the same error to whatever prints.
            Sign(
                "Input/output error",
                near=r"\A(?![\s\S]*(print\(|std(out|err|in)\b|tqdm|termios|\bpty\b|input\())",
                unless="NCCL|ibv_|NET/|NVRM|modprobe|/dev/(tty|pts|nvidia)|nvidia-",
            ),
            "Stale (|NFS )file handle",
            Sign(
                "(Transport endpoint is not connected|Cannot send after transport endpoint "
                "shutdown)",
                line=r"[ '\"]/\w|Errno 108",
                unless="NCCL|gloo|c10d|socket",
            ),
            Sign("Read-only file system", line=r"Error: "),
            "([Errno 37] No locks available|Structure needs cleaning)",
            Sign("(nfs: server … not responding|LustreError … evicted)", Weight.SYMPTOM),
            "[Errno #] (Remote I/O error|Communication error on send)",
        ),
        is_survivable=True,
    ),
)
