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
        "scheduled right)",
        (
            "Ask for no more GPUs and CPUs, over all workers, than `ray status` shows. Actors that "
            "live on keep theirs.",
        ),
        is_whole=True,
    ),
)
