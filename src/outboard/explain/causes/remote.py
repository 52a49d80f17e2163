"""Faults of the remote GPU, in outboard's words and in those of the `rgpu` package on PyPI."""

from outboard.explain.causes.base import Cause, Sign, Weight

CAUSES = (
    Cause(
        "rgpu-connect-failed",
        "The program could not reach its GPU server, or was turned away.",
        fault="network",
        retry="no",
        remedies=(
            "Run `outboard doctor`, or `outboard doctor --host HOST`. It tests the tunnel, the "
            "port and the token in turn.",
            "`outboard run --host HOST SCRIPT` sets all of them up. By hand, the device uses "
            "`RGPU_OPSERVER` and port 9720.",
        ),
        signs=(
            Sign(
                "(Nothing is listening at|closed the connection without an answer|is not an "
                "outboard server)",
                unless="Warning",
            ),
            Sign(
                "(outboard.errors.(ServerUnreachable|HostUnreachable|Refused)|refused this "
                "program|outboard: ssh to … failed)",
                Weight.SYMPTOM,
            ),
            Sign("rgpu is not available", Weight.BYSTANDER),
            "(speaks protocol|could not reach rgpu-opserver|is not an rgpu-opserver)",
            Sign(
                "(ConnectionRefusedError|ConnectionResetError|ConnectionError)",
                near=r"rgpu[/\\]\w+\.py",
            ),
        ),
    ),
    Cause(
        "rgpu-version-mismatch",
        "The program and its GPU server have different versions of torch, or of outboard.",
        fault="environment",
        retry="no",
        remedies=(
            "Install the same major.minor of torch, and the same outboard, on both. `outboard "
            "deploy HOST` does that.",
            "`RGPU_ALLOW_VERSION_MISMATCH=1` is only a stopgap.",
        ),
        signs=(
            "The server has torch … and this program",
            "this client has torch … but rgpu-opserver has",
            "(speaks version # of the protocol|It is another release of outboard|has torch … and "
            "this machine)",
        ),
        explains=("rgpu-connect-failed",),
    ),
    Cause(
        "rgpu-deploy-failed",
        "The server could not be started on the host.",
        fault="environment",
        retry="no",
        remedies=(
            "The lines before DEAD give the reason. For more, run `outboard deploy HOST --logs | "
            "outboard explain`.",
            "A first install takes minutes. Let it finish, and start no second one.",
        ),
        signs=(
            Sign("DEAD", line=r"^DEAD(:|$)"),
            "(outboard.errors.CannotDeploy|outboard: The server (exited|could not start|was not "
            "ready)|pip failed on the host)",
        ),
        weight=Weight.BYSTANDER,
    ),
    Cause(
        "rgpu-session-lost",
        "The session with the GPU server has ended, or could not be reached.",
        fault="network",
        retry="no",
        remedies=(
            "Run the program again from its last checkpoint. In a notebook, call `rgpu.reset()` "
            "first.",
            "If the link was down for long, raise `RGPU_RECONNECT_SECONDS`. If the session was "
            "parked for too long, raise the server's `--keep`.",
        ),
        signs=(
            Sign(
                "(SessionLost:|SessionUnreachable:|The rgpu session is lost|the server no longer "
                "has this session)",
                unless="except |import ",
            ),
        ),
        weight=Weight.SYMPTOM,
    ),
    Cause(
        "rgpu-unsupported-op",
        "The remote GPU cannot run this operation.",
        fault="code",
        retry="no",
        remedies=(
            "Run that part on the CPU, or write it with PyTorch's own operations.",
            "For a custom operation, start the server with `--import MODULE`.",
            "Or run the whole program beside the GPU, with `outboard run --host HOST --on-host`.",
        ),
        signs=(
            Sign("is not an aten op", unless="Warning|eagerly"),
            "(rgpu cannot (run|copy)|rgpu has no gradient|does not work on a remote GPU|cannot "
            "write into an out= tensor)",
            Sign("(outboard.errors.Unsupported|RemoteNotImplementedError)", Weight.SYMPTOM),
        ),
    ),
    Cause(
        "rgpu-compile-backend",
        "`torch.compile` tried to compile for the remote GPU on this machine.",
        fault="code",
        retry="no",
        remedies=('Use `torch.compile(model, backend="rgpu", dynamic=False)`.',),
        signs=(
            Sign(
                "(BackendCompilerFailed|InductorError)",
                Weight.SYMPTOM,
                near=r"\brgpu\b|RemoteTensor|privateuse",
            ),
        ),
    ),
    Cause(
        "rgpu-shim-incomplete",
        "A program under the CUDA shim made a call that the shim does not have, or loaded a stock "
        "library.",
        fault="environment",
        retry="no",
        remedies=(
            "`outboard shim check -- PROGRAM` shows what it loaded and lacks. PyTorch does best on "
            "the device, with no --shim, and `--on-host` runs any program.",
        ),
        signs=(
            Sign(
                "(CUDA_ERROR_NOT_SUPPORTED|cudaErrorNotSupported|operation not supported|not "
                "implemented|unimplemented)",
                near=r"\[rgpu\]|rgpu-server|RGPU_SERVER|\bshim\b",
            ),
        ),
        explains=("cuda-not-supported",),
    ),
    Cause(
        "parameter-swap-failed",
        "Moving the model failed, because something still refers to its parameters.",
        fault="code",
        retry="no",
        remedies=(
            "Move the model before any forward pass that tracks gradients. Or build it again, and "
            "load its weights.",
        ),
        signs=(
            "(_apply: Couldn't swap|Expected use_count of t(1|2) to be|Cannot swap t(1|2) because)",
            "Expected single reference to (a|b)'s Tensor object",
        ),
    ),
    Cause(
        "local-backward-after-rgpu",
        "`backward()` ran on this machine's own GPU in a process that had added another device to "
        "PyTorch.",
        fault="code",
        retry="no",
        remedies=(
            "Train locally in a process that never imports `rgpu`.",
            "Any other added (PrivateUse1) device does the same, even one that loads itself. "
            "`TORCH_DEVICE_BACKEND_AUTOLOAD=0` stops those.",
        ),
        signs=(
            "opt_ready_stream && opt_parent_stream",
            "cannot run on this machine's own GPU",
        ),
    ),
)
