"""Faults of a GPU itself. Xid 13, 31 and 43 are not here: programs cause those."""

from outboard.explain.causes.base import Cause, Sign, Weight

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
            Sign("NVRM: Xid", line=r"Xid \(.*\): (48|63|64|94|95|140),"),
            Sign("Xid(| error| code) (48|63|64|94|95|140)", unless=r"\bno\b|ignor"),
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
            "NVLink: fatal error detected",
            # Lines of detail follow each SXid, and do not say whether it was fatal.
            Sign("SXid PCI", unless=r"non-?fatal|Severity 0|Data \{"),
            Sign(
                "NVRM: Xid",
                line=r"Xid \(.*\): (74|14[4-9]|150),|previous Xid (74|14[4-9])",
                unless="non-?fatal",
            ),
            Sign("Xid(| error| code) (74)", unless=r"\bno\b|ignor"),
        ),
        explains=("illegal-memory-access",),
    ),
    Cause(
        "gpu-unresponsive",
        "The GPU does not answer, or its driver says that it needs a reset.",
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
            Sign("NVRM: Xid", line=r"Xid \(.*\): (62|119|120|143),"),
            Sign("Xid(| error| code) (62|119|120|143)", unless=r"\bno\b|ignor"),
            Sign("GPU recovery action changed from", line=r" to 0x0*[1-9a-f]"),  # Xid 154.
            Sign("Xid(| error| code) 154 … (Reset|Reboot) Required", unless=r"to 0x0+\b"),
            Sign("NVRM: Xid", line=r"Xid \(.*\): 154,(?!.*changed from).*(Reset|Reboot)"),
            "(NV_ERR_RESET_REQUIRED|NVMLError_ResetRequired|NV_ERR_GPU_IN_FULLCHIP_RESET)",
            "GPU Recovery Action : (Reset|Reboot|Drain)",
            Sign("(reason :GPU Hang|ErrorDeviceLost|DXGI_ERROR_DEVICE_HUNG)", Weight.SYMPTOM),
            Sign("CTX SWITCH TIMEOUT", Weight.SYMPTOM, line="Xid"),
        ),
        is_of_one_gpu=True,
        explains=("gpu-held-by-others", "illegal-memory-access", "cuda-init-failed", "job-hung"),
    ),
)
