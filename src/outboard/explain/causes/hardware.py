"""Faults of a GPU itself. Xid 13, 31 and 43 are not here: programs cause those."""

from outboard.explain.causes.base import Cause, Sign

CAUSES = (
    Cause(
        "gpu-ecc-error",
        "The GPU's memory has an error that could not be corrected.",
        fault="device",
        retry="yes",
        remedies=(
            "Resume from a checkpoint on another GPU.",
            "Give the administrator the GPU's UUID, from `outboard gpus --json`. It needs a reset, "
            "or replacing.",
        ),
        signs=(
            Sign("uncorrectable ECC error (encountered|detected)", unless=r"\b(no|0) uncorr"),
            "(cudaErrorECCUncorrectable|CUDA_ERROR_ECC_UNCORRECTABLE|uncorrectable double bit "
            "error)",
            Sign("NVRM: Xid", line=r"Xid \(.*\): (48|64|94|95|140),"),
            Sign("Xid(| error| code) (48|64|94|95|140)", unless=r"\bno\b|ignor"),
        ),
        explains=("illegal-memory-access", "gpu-unresponsive"),
        is_of_one_gpu=True,
    ),
    Cause(
        "gpu-fell-off-bus",
        "The GPU has stopped answering on its PCIe bus.",
        fault="device",
        retry="node",
        remedies=(
            "Use another machine until this one has been rebooted.",
            "If it happens again, the administrator should check the card's power, heat and "
            "seating.",
        ),
        signs=(
            "fallen off the bus",
            "(GPU is lost|NVMLError_GpuIsLost)",
            "Unable to determine the device handle",
            Sign("NVRM: Xid", line=r"Xid \(.*\): (79),"),
            Sign("Xid(| error| code) (79)", unless=r"\bno\b|ignor"),
        ),
        explains=("gpu-unresponsive", "illegal-memory-access", "cuda-init-failed", "nvlink-error"),
        is_of_one_gpu=True,
    ),
    Cause(
        "nvlink-error",
        "A link between GPUs reported an error.",
        fault="device",
        retry="node",
        remedies=(
            "Give the administrator the output of `nvidia-smi nvlink -e`, and use another machine.",
            "If it follows your program to other machines, a kernel is reading another GPU's "
            "memory out of bounds.",
        ),
        signs=(
            "(uncorrectable NVLink "
            "error|cudaErrorNvlinkUncorrectable|CUDA_ERROR_NVLINK_UNCORRECTABLE)",
            "peer GPU memory over nvlink or a hardware error",
            "(SXid PCI|NVLink: fatal error detected)",
            Sign("NVRM: Xid", line=r"Xid \(.*\): (74|14[4-9]|150),|previous Xid (74|14[4-9])"),
            Sign("Xid(| error| code) (74)", unless=r"\bno\b|ignor"),
        ),
        explains=("illegal-memory-access",),
    ),
    Cause(
        "gpu-unresponsive",
        "The GPU does not answer.",
        fault="device",
        retry="yes",
        remedies=(
            "Run `outboard gpus`, which tries each GPU with a time limit, and use one that works.",
            "Report the bad one to the administrator: it needs a reset. On a GPU that drives a "
            "screen, long kernels are also stopped.",
        ),
        signs=(
            "(launch timed out and was "
            "terminated|cudaErrorLaunchTimeout|CUDA_ERROR_LAUNCH_TIMEOUT)",
            "(RmInitAdapter failed|rm_init_adapter failed|GPU requires reset)",
            "Timeout … waiting for RPC (from|response from) GPU",
            "(kgspLogRpcTimeout|GSP RPC timeout detected)",
            "(Starting CUDA took more than|hung at its first CUDA call)",
            Sign("NVRM: Xid", line=r"Xid \(.*\): (119|120),"),
            Sign("Xid(| error| code) (119|120)", unless=r"\bno\b|ignor"),
        ),
        is_of_one_gpu=True,
    ),
)
