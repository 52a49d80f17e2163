"""Advice for jobs that crash, hang or wait."""

from outboard.explain.causes.base import Advice

ADVICE = (
    Advice(
        "native-crash",
        "Under llama.cpp or Ollama",
        "(ggml|llama runner)",
        (
            "Update it, and download the model again: most such crashes come from a model that is "
            "newer than the program, or a damaged file.",
            "Try it on the CPU, with `-ngl 0` or `num_gpu 0`, and with a shorter context. The "
            "server's log has the lines before the crash.",
        ),
        is_whole=True,
    ),
    Advice(
        "native-crash",
        "After an illegal instruction",
        "(Illegal instruction|SIGILL)",
        (
            "A package needs instructions that this CPU lacks, such as AVX. Build it on this "
            "machine.",
        ),
    ),
    Advice(
        "gpu-unresponsive",
        "If the driver asks for a reboot",
        "to 0x# (Node Reboot|OS Reboot)",
        ("Use another machine until this one has been rebooted.",),
    ),
    Advice(
        "gpu-unresponsive",
        "If the driver asks for a reset",
        "(Reset Required|requires reset|Drain and Reset)",
        (
            "Use another GPU, and ask the administrator to reset this one with `nvidia-smi "
            "--gpu-reset`, or to reboot.",
        ),
        not_amid="to 0x# (Node Reboot|OS Reboot)",
    ),
    Advice(
        "nccl-system-error",
        "On a Slingshot network",
        "(FI_CXI|provider is cxi|hsn0|Slingshot)",
        (
            'Set `NCCL_NET="AWS Libfabric"`, `FI_CXI_OPTIMIZED_MRS=false` and '
            "`FI_CXI_DISABLE_HOST_REGISTER=1`, and load the site's libfabric plugin.",
        ),
    ),
    Advice(
        "job-hung",
        "While the ranks meet",
        "(GLOBAL_RANK: 0, MEMBER|Waiting in store based barrier)",
        (
            "Start one task for each GPU. Under Slurm, Lightning needs `srun`, with "
            "`--ntasks-per-node` equal to `devices` and `--nodes` equal to `num_nodes`.",
            "Check that each node reaches `MASTER_ADDR:MASTER_PORT`. `outboard doctor "
            "--distributed` tests that.",
        ),
        not_amid="(All distributed processes registered|(wait|waits) for it in)",
        is_whole=True,
        summary="The job hung at its start, where the ranks did not all meet.",
    ),
    Advice(
        "node-failure",
        "If PBS could not start it",
        "(Exit_status=-9|Job cannot be executed)",
        (
            "Check that the folder for the job's output exists and has room, and submit it again. "
            "`tracejob ID` shows what the node said.",
        ),
    ),
    Advice(
        "waiting-for-resources",
        "Under Ray",
        "(placement group|cannot currently be scheduled|can fulfill resource request|"
        "scheduled right|Insufficient cluster resources)",
        (
            "Ask for no more GPUs and CPUs, over all workers, than `ray status` shows. Actors that "
            "live on keep theirs.",
        ),
        is_whole=True,
    ),
    Advice(
        "cuda-library-error",
        "If CUDA refused to launch a kernel",
        "(invalid configuration argument|too many (resources requested|blocks in)|"
        "cudaErrorInvalidConfiguration|LAUNCH_OUT_OF_RESOURCES)",
        (
            "Look for a tensor that is empty, or has more than 65,535 rows in a batch dimension. "
            "Skip the one, and split the other.",
            "In a kernel of your own, use fewer threads in a block.",
            "`CUDA_LAUNCH_BLOCKING=1` shows the true line.",
        ),
        is_whole=True,
        summary="CUDA refused to launch a kernel of this size.",
    ),
    Advice(
        "cuda-library-error",
        "While a CUDA graph is recorded",
        "(when stream is capturing|previous error during capture|capturing stream has unjoined|"
        "depend on a capturing)",
        (
            "Turn CUDA graphs off: `--enforce-eager` in vLLM, `--disable-cuda-graph` in SGLang, "
            "and the default mode of `torch.compile`. A hidden error then shows itself.",
            "Take `.item()`, copies to the CPU and shapes that depend on data out of the recorded "
            "code.",
        ),
        is_whole=True,
        summary="The program did something that a CUDA graph cannot record.",
    ),
    Advice(
        "cuda-library-error",
        "If a handle is not valid",
        "(invalid resource handle|invalid device context|CUDA_ERROR_INVALID_(CONTEXT|HANDLE))",
        (
            "Use each stream, event and engine on the GPU and in the context that made it: set the "
            "device first in every thread, and let only one library make the context.",
        ),
        summary="CUDA was given a stream or a context that is of another GPU, or is gone.",
    ),
    Advice(
        "cuda-library-error",
        "If CUDA refused an argument",
        "((error|failed|CUDA|Runtime|Driver): invalid argument|CUDA_ERROR_INVALID_VALUE)",
        (
            "Run again with `CUDA_LAUNCH_BLOCKING=1` and a smaller input, to find the kernel. It "
            "may be given an empty or a huge tensor, or need more shared memory than this GPU has.",
            "If it is a package's own kernel, update that package, or turn the kernel off.",
        ),
        not_amid="(CUBLAS|CUDNN)_STATUS",
        is_whole=True,
        summary="CUDA refused the arguments of a call.",
    ),
    Advice(
        "fabric-manager-not-ready",
        "If only NVLink SHARP fails",
        "Failed to bind NVLink SHARP",
        ("Set `NCCL_NVLS_ENABLE=0` as a stopgap.",),
        summary="NCCL could not use the NVSwitch's multicast, which Fabric Manager sets up.",
    ),
    Advice(
        "world-size-mismatch",
        "If MPI has too few slots",
        "not enough slots available",
        (
            "Ask the scheduler for as many tasks as `-np`, or give each host its `slots=` in the "
            "host file.",
        ),
    ),
    Advice(
        "nccl-connect-failed",
        "If the launcher cannot start its remote part",
        "(not reachable via ssh|unable to reliably start one or more daemons)",
        (
            "Check that `ssh NODE true` works without a password for every node in the host file, "
            "and that the launcher is on each one's `PATH`.",
        ),
        is_whole=True,
        summary="The launcher could not start its processes on another node.",
    ),
    Advice(
        "rendezvous-timeout",
        "If MPI does not start",
        "An error occurred in MPI_Init",
        (
            "Start it with the `mpirun` of the MPI that it was built with, the same on every node. "
            "Under Slurm, try `srun --mpi=pmix`.",
        ),
    ),
    Advice(
        "rendezvous-timeout",
        "Under Ray",
        "(register worker with raylet|connect to GCS)",
        (
            "Read `raylet.out` and `dashboard_agent.log` under /tmp/ray/session_latest/logs, and "
            "check the head's address.",
            "In a scheduler's job, give `ray.init` the job's own `num_cpus`: Ray otherwise starts "
            "a worker for every core of the node.",
        ),
        is_whole=True,
        summary="A Ray process could not reach its node's raylet, or the head.",
    ),
    Advice(
        "nan-loss",
        "While generating text",
        "probability tensor contains either",
        (
            "Load the model in bf16 or fp32, not fp16, and keep the temperature above 0.",
            "If it happens only when the model is spread over several GPUs, run `outboard doctor`: "
            "copies between them may be corrupt.",
        ),
        is_whole=True,
        summary="The model's output became NaN or infinite.",
    ),
)
