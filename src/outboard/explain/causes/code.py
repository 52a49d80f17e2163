"""Mistakes in a program that show on one GPU."""

from outboard.explain.causes.base import EXITED, IN_AN_ERROR, Cause, Sign, Weight, cuda_error

FINITE_LOSS = r"(?i:loss)\W{1,5}(tensor\()?[0.]*[1-9]"
# NCCL's have causes of their own, and a call that fails while a program cleans up harms nothing.
_HARMLESS_CALL = r"warn|NCCL|\bINFO\b|::~|dealloc|destroy|clean-?up|unload"

CAUSES = (
    Cause(
        "device-side-assert",
        "A kernel's own check failed: nearly always an index that is out of range. The GPU is "
        "fine.",
        fault="code",
        retry="no",
        remedies=(
            "Check that labels are in [0, number of classes), or equal `ignore_index`.",
            "Check that token ids are below the embedding's size, and that no sequence is longer "
            "than the model's positions.",
            "Check probabilities for NaN, and that a binary cross entropy's inputs are in [0, 1].",
            "Run again with `CUDA_LAUNCH_BLOCKING=1`, or on the CPU, to see the true line. Restart "
            "the process: it cannot use CUDA any more.",
        ),
        signs=(
            "device-side assert triggered",
            "(cudaErrorAssert|CUDA_ERROR_ASSERT)",
            "block: [#], thread: [#] Assertion",
            cuda_error("710"),
            "Assertion `(t >= 0 && t < n_classes|srcIndex < srcSelectDimSize|"
            "input_val >= zero && input_val <= one)` failed",
        ),
        explains=("illegal-memory-access",),
        is_reported_late=True,
    ),
    Cause(
        "illegal-memory-access",
        "A kernel touched memory that is not its own.",
        fault="code",
        retry="no",
        remedies=(
            "Run again with `CUDA_LAUNCH_BLOCKING=1` to find the operation, then under "
            "`compute-sanitizer`.",
            "Suspect custom kernels, very large tensors and tensors on two GPUs. Suspect the card "
            "only if one GPU always fails.",
        ),
        signs=(
            "illegal memory access was encountered",
            "(cudaErrorIllegalAddress|CUDA_ERROR_ILLEGAL_ADDRESS|CUDA_ERROR_MISALIGNED_ADDRESS)",
            "(error|failure|failed|CUDA)(| #) misaligned address",
            Sign(
                "(an illegal instruction was encountered|unspecified launch failure)",
                Weight.SYMPTOM,
            ),
            Sign("NVRM: Xid", line=r"Xid \(.*\): (13|31),"),
            Sign(
                "(CUDA_ERROR_(LAUNCH_FAILED|ILLEGAL_INSTRUCTION)|cudaError(LaunchFailure|"
                "IllegalInstruction))",
                Weight.SYMPTOM,
            ),
            "(Memory access fault by GPU|cudaErrorMisalignedAddress)",
            cuda_error("700|716"),
            Sign(
                "(illegal memory access|Warp (Out of range|Illegal) address)",
                Weight.SYMPTOM,
                line=IN_AN_ERROR,
            ),
            "(operation not supported on global/shared address space|hardware stack error|invalid "
            "program counter|HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION)",
            "Invalid __(global|shared|local)__ (read|write|atomic) of size #",
        ),
        is_reported_late=True,
    ),
    Cause(
        "mixed-devices",
        "One operation was given tensors on different devices.",
        fault="code",
        retry="no",
        remedies=(
            "Move the model and every input to one device. `x.to(device)` returns the moved "
            "tensor: assign it.",
            "Make a module's constants with `register_buffer`, and keep its layers in an "
            "`nn.ModuleList`.",
        ),
        signs=(
            "Expected all tensors to be on the same device",
            "Input type (torch.(Float|Half|Double|BFloat16|Byte)Tensor|CPU…Type) and weight type "
            "(torch.cuda|CUDA…Type)",
            "Input type (torch.cuda…Tensor|CUDA…Type) and weight type "
            "(torch.(Float|Half|Double|BFloat16)Tensor|CPU…Type)",
            "indices should be either on cpu or",
            "Expected object of (device type|backend) (cuda|cpu) but got (device type|backend)",
            "Expected object of type torch.(cuda.(Float|Long)Tensor but found type "
            "torch.|(Float|Long)Tensor but found type torch.cuda.)(Float|Long)Tensor",
            "(Input and (parameter|hidden) tensors are not at the same device|arguments are "
            "located on different GPUs)",
            "(module must have its parameters and buffers on device|Input, output and indices must "
            "be on the current device)",
            "(is on CPU, but expected (it|them) to be on GPU|to have the same device as tensor for "
            "argument)",
            "expected device (cuda:#|cpu) but got device",
            "(can't convert (cuda|rgpu):# device type tensor|can't convert CUDA tensor) to numpy",
            "(Tensors of the same index must be on the same device|Tensor on device … is not on "
            "the expected device)",
            "Expected a '(cuda|cpu)' device type for generator but found",
            "cannot be accessed from Triton",
            "Expected tensor to have (CPU|CUDA) Backend, but got tensor with",
            "Input type (torch.cuda.FloatTensor and bias type torch.|torch.FloatTensor and bias "
            "type torch.cuda.)FloatTensor",
            "(should be a 1D CPU int64 tensor, but got 1D cuda|only dense CPU tensors can be "
            "pinned)",
            "to a storage on different device",
            "output_device # and module parameters device type=cpu",
            "(No backend type associated with device type cpu|Tensors must be CUDA and dense)",
            "Device Propagation for … found two different devices",
            Sign(
                "(must be on the same device|must be a CUDA tensor|must be on CUDA)", line="Error: "
            ),
            Sign("Expected a cuda device, but got: cpu"),
            Sign("device=cpu supported: cuda", amid="No operator found for"),
            "(All input tensors need to be on the same GPU|"
            "Received incompatible devices for jitted)",
            Sign("(Expected … is_cuda to be true|is_cuda INTERNAL ASSERT FAILED)", line="Error: "),
            Sign(
                "Could not run '(flash_attn|xformers|_C)::… with arguments from the 'CPU' backend",
            ),
            Sign(
                "(must be (a |)(CUDA|GPU) tensor…|to be on the same device|to be on (CUDA|GPU)|"
                "should be on "
                "the same device|are on different devices|Expected all tensors to be on)",
                Weight.SYMPTOM,
                line=IN_AN_ERROR,
            ),
            "(Trying to access resource … located in device|"
            "Attempted to set the storage of a tensor on device)",
            Sign("(cuda:# and cpu|cpu and cuda:#)", Weight.SYMPTOM, line=IN_AN_ERROR + ".*device"),
            Sign(
                "(but found at least two devices|but got … is on (cpu|"
                "cuda:#), different from other tensors)"
            ),
            Sign(
                "Expected object of type torch.(cuda.|)(Float|Long|Double|"
                "Byte)Tensor but found type",
                line=r"type torch\.cuda\..*type torch\.[A-Z]|type torch\.[A-Z].*type torch\.cuda",
            ),
            Sign("Cannot assign (|node |edge )feature … on device", line=IN_AN_ERROR),
            "Assertion THCTensor_checkGPU…",
            "Placeholder storage has not been allocated on MPS device",
            "Input type (MPSFloatType and weight type torch.FloatTensor|torch.FloatTensor and "
            "weight type MPSFloatType)",
            "Implicit conversion to a (NumPy array|host NumPy array via __array__) is not allowed",
            "Tensor found on device … but backend constrained to",
        ),
    ),
    Cause(
        "invalid-device-ordinal",
        "The program asked for a GPU number that this process does not have.",
        fault="code",
        retry="no",
        remedies=(
            "Visible GPUs count from 0, whatever `CUDA_VISIBLE_DEVICES` lists. Use the local rank, "
            "and start no more ranks on a node than it has GPUs.",
            'Load a checkpoint from another machine with `map_location="cpu"`.',
            "Under Slurm, ask for `--gpus-per-node`, not `--gpus-per-task`.",
        ),
        signs=(
            "invalid device ordinal",
            Sign("on CUDA device # but torch.cuda.device_count is", unless=r"\(\) is 0"),
            "(less than or equal to the number of visible devices|number of required GPUs exceeds "
            "the total number)",
            Sign("But your machine only has", unless=r"only has: \[\]"),
            "(AssertionError: Invalid device id|device >= 0 && device < num_gpus)",
            Sign("cudaErrorInvalidDevice", unless="invalid device"),  # As in `… device function`.
            "There is no (device rgpu|cuda):#",
            Sign("Invalid CUDA 'device … requested", near=r"device_count\(\): [1-9]"),
            "ranks on this node, but only # GPU",
            "is not a valid GPU id or is not available",
            "World size # is larger than the number of available GPUs",
            "No slot '#' specified on host",
            cuda_error("101"),
        ),
    ),
    Cause(
        "cuda-fork-after-init",
        "A process that was forked after its parent had used CUDA tried to use it too.",
        fault="code",
        retry="no",
        remedies=(
            "Keep CUDA out of datasets and `collate_fn`, and move batches to the GPU in the "
            "training loop.",
            'Or start workers with `spawn`: `multiprocessing_context="spawn"`, or '
            '`set_start_method("spawn")`.',
        ),
        signs=(
            "Cannot re-initialize CUDA in forked subprocess",
            Sign(
                "(CUDA|CUDA runtime) error(| #): initialization error",
                near=r"worker|multiprocessing|fork|Process-\d",
            ),
            "(can't create new processes if CUDA is already initialized|CUDA has been initialized "
            "before the notebook_launcher)",
            Sign("CUDA error: initialization error", Weight.BYSTANDER, not_amid="ggml"),
            "CUDA initialized before forking",
            Sign("Failed setting context: CUDA_ERROR_NOT_INITIALIZED", Weight.SYMPTOM),
            Sign("initialization error", near="DataLoader worker", unless="container"),
        ),
        explains=("cuda-init-failed",),
    ),
    Cause(
        "cuda-library-error",
        "A call to CUDA, cuBLAS or cuDNN failed. That usually hides an index out of range, or a "
        "full GPU.",
        fault="code",
        retry="no",
        remedies=(
            "Run again with `CUDA_LAUNCH_BLOCKING=1` and a smaller batch, and explain that log.",
            "If it fails at the first operation of any program, run `outboard doctor`.",
        ),
        signs=(
            Sign(
                "(CUBLAS|CUDNN|CUSOLVER|CUSPARSE)_STATUS_(NOT|ALLOC|EXECUTION|INTERNAL|INVALID|"
                "MAPPING|BAD|ARCH|SUBLIBRARY)",
                unless="Plan failed|Warning",
            ),
            "(CUFFT_(INTERNAL_ERROR|EXEC_FAILED|ALLOC_FAILED)|cublas runtime error)",
            "(Unable to find a valid cuDNN algorithm|unable to find an engine to execute this "
            "computation)",
            "(Failed to get convolution algorithm|Blas (GEMM|SGEMM|xGEMM) launch failed|DNN "
            "library initialization failed)",
            "(cuSolver|cuBlas|cuSparse) (internal error|execution failed|has not been initialized)",
            "(gpusolverDnCreate|cusolverDnCreate|gpublasCreate|cublasCreate) … failed",
            "(On entry to … parameter number # had an illegal value|cublasLt ran into an error)",
            "(Blas (xGEMV|xGEMMBatched) launch failed|without BLAS support|"
            "No BLAS support for stream)",
            "(DNN library is not found|Fail to find the dnn implementation|No algorithm worked)",
            "(Failed to determine best cudnn convolution algorithm|cuDNN launch failure|Failed to "
            "call (ThenRnn|DoRnn)(Forward|Backward))",
            "(cuDNN API failed with status|cuBLAS (API failed with status|failed with status|"
            "error # "
            "at)|cuDNN Frontend error)",
            "(GetBlasGemmAlgorithms|(failed|unable) to create (cublas|cudnn|cusolver|"
            "cuFFT) (handle|batched plan|plan))",
            "(Blas (GEMV|xGEMV) launch failed|cuBLAS call failed|"
            "cublas error: the GPU program failed)",
            Sign(
                "(cuFFT|cusolver|cusparse|cuRAND|cuDNN|cuBLAS) error",
                line=r"Error: (?i:cu\w+ error)",
            ),
            "(No valid engine configs|Autotuning failed for HLO|All algorithms tried for … failed)",
            Sign(
                "(invalid configuration argument|too many resources requested for launch|too many "
                "blocks in cooperative launch|invalid resource handle|invalid device context)",
                line=r"(?i)error|fail",
                unless=_HARMLESS_CALL,
            ),
            Sign(
                "((CUDA|HIP) (error|driver error|runtime error|kernel failed|failed with error|"
                "Runtime|Driver)|Triton Error CUDA|Error)(| #): invalid argument",
                line=r"(?i:cuda|\bhip\b)|\.cu\b",
                unless=_HARMLESS_CALL,
            ),
            Sign(
                "(cudaError(InvalidValue|InvalidConfiguration|LaunchOutOfResources|"
                "InvalidResourceHandle)|CUDA_ERROR_(INVALID_VALUE|LAUNCH_OUT_OF_RESOURCES|"
                "INVALID_CONTEXT|INVALID_HANDLE))",
                unless=_HARMLESS_CALL,
            ),
            "(operation not permitted when stream is capturing|operation failed due to a previous "
            "error during capture|capturing stream has unjoined work|operation would make the "
            "legacy stream depend on a capturing)",
            Sign("Error Code #: (Cask|Cudnn|Cublas|CuTensor)", unless=_HARMLESS_CALL),
            "(kernel execution error. m: #|stream is uninitialized or in an error state)",
            "(cuBLAS|cuDNN|cuSPARSE|cuSOLVER|cuFFT|cuRAND) (error|failed|failure) #",
            Sign(
                "(cutlass|cutlass_matmul.h:#) … (Error Internal|kErrorInternal)", line=IN_AN_ERROR
            ),
        ),
        weight=Weight.SYMPTOM,
        is_survivable=True,
        is_reported_late=True,
    ),
    Cause(
        "native-crash",
        "The process crashed in native code.",
        fault="code",
        retry="no",
        remedies=(
            "Run it with `python -X faulthandler` and `num_workers=0` to see where.",
            "Rebuild compiled extensions for this version of torch.",
        ),
        signs=(
            "Segmentation fault",
            Sign(
                EXITED + "(-11|139|-4|132|-8|136|-1073741819|3221225477|0xc0000005)",
                unless="Exit_status ?= ?-",
            ),
            "(signal SIGSEGV|Signal 11 SIGSEGV|SIGSEGV received|Signals.SIGSEGV|Caught signal "
            "11|(by|of|with) SIGSEGV)",
            "(Windows fatal exception: access violation|Illegal instruction core dumped|double "
            "free (or corruption|detected)|free: invalid pointer)",
            "(malloc: (corrupted|invalid|unaligned)|corrupted (size vs. prev_size|double-linked "
            "list)|munmap_chunk: invalid pointer)",
            Sign(
                "Assertion … failed",
                line=r"\d: .*Assertion \W.*\W failed",
                unless="thread: |cudaError_t",  # That one only ends a check of a CUDA call.
            ),
            Sign("(GGML|LLAMA|WHISPER)_ASSERT", line=r"_ASSERT(\(.*\) failed|: \S)"),
            "(Uncaught SIGSEGV|SIGSEGV: segmentation violation|SIGILL: illegal instruction|signal: "
            "illegal instruction|Fatal Python error: (Illegal instruction|"
            "Floating point exception))",
            "(Floating point exception core dumped|stack smashing detected|"
            "unexpected fault address|"
            "has terminated: error:fault|access violation (reading|writing))",
            # Whatever gives up in native code aborts, so these come after any other sign.
            Sign(
                "(Aborted core dumped|Fatal Python error: Aborted|Signal 6 SIGABRT|signal SIGABRT|"
                "SIGABRT: abort|SIGABRT received|Signals.SIGABRT|signal: aborted)",
                Weight.BYSTANDER,
            ),
            Sign(
                EXITED
                + "(-6|134|245|250|-107374#|107374#|322122#|0xc0000#(|a|d|fd)|1844674407263#)",
                Weight.BYSTANDER,
                unless="Exit_status ?= ?-|0xc000013a|3221225786|1073741510",  # The last are Ctrl-C.
            ),
            Sign(
                "Check failed",
                Weight.BYSTANDER,
                line=r"^Check failed: |\bF(\d{3,4})? .*\] +Check failed: ",
            ),
            Sign("segfault at", line=r"\]: segfault at [0-9a-f]+ ip "),
            Sign("ggml-cuda.cu:#: CUDA error", Weight.BYSTANDER),
            "(Caught signal (4|8)|Signal (4 SIGILL|8 SIGFPE)|(signal |Signals.)SIG(ILL|FPE)|"
            ""
            "Segfault encountered)",
            Sign(
                "(LLVM ERROR|pure virtual method called)",
                Weight.BYSTANDER,
                line="^(LLVM ERROR: |pure)",
                amid="(Abort|core dumped|exitcode)",
            ),
            Sign(
                "fatal error",
                Weight.BYSTANDER,
                line=r"(ggml|llama)\S*\.(c|cpp|cu|cuh):\d+: fatal error$",
            ),
            Sign(
                "(panic: runtime error|fatal error: unexpected signal|Exception 0xc0000005)",
                Weight.BYSTANDER,
                amid="(goroutine|PC=0x)",
            ),
            Sign(
                "(core dumped|Abort trap: 6|exited on signal 6|Process received signal)",
                Weight.BYSTANDER,
                unless="Quit|Bus error|limit exceeded",
            ),
            Sign("(task #|tasks #(|-#)|line #): Aborted", Weight.BYSTANDER),
            Sign(
                "terminate called (without an active exception|after throwing an instance|"
                "recursively)",
                Weight.BYSTANDER,
                not_amid="(c10d|DistBackendError|DistNetworkError|NCCL error|gloo::)",
            ),
            Sign("assertion … failed in", Weight.BYSTANDER, line=r"assertion '.*' failed in .*::"),
            Sign("in ggml_abort", Weight.BYSTANDER, line=r"^#\d+ +0x"),
        ),
        weight=Weight.SYMPTOM,
        explains=("loader-worker-died",),
        last_words="^(Aborted$|段错误|已放弃|Speicherzugriffsfehler|Erreur de segmentation)",
    ),
    Cause(
        "loader-worker-died",
        "A DataLoader worker died, and did not say why.",
        fault="unknown",
        retry="no",
        remedies=(
            "Run it with `num_workers=0`: an error in the dataset then shows its own traceback.",
            "If that works, the workers most likely ran out of RAM or of /dev/shm. Use fewer, ask "
            "for more RAM, and start a container with `--shm-size=8g`.",
            'On Windows and macOS, start training under `if __name__ == "__main__":`, and define '
            "the dataset in a module, not in a notebook.",
        ),
        signs=(
            "DataLoader worker pid(|s) … exited unexpectedly",
            "DataLoader worker pid # is killed by signal: (Aborted|Floating point|Illegal)",
            "(One or more background workers are no longer alive|"
            "MultiThreadedAugmenter.abort_event was set)",
            "(One of the subprocesses has abruptly died during map|"
            "DataLoader # workers exit unexpectedly)",
            Sign("RuntimeError: Pin memory thread exited unexpectedly", Weight.BYSTANDER),
        ),
        weight=Weight.SYMPTOM,
    ),
    Cause(
        "nan-loss",
        "The loss or its gradients became NaN or infinite, and training did not recover.",
        fault="code",
        retry="no",
        remedies=(
            "If it trains in fp16, use bf16, or else fp32: fp16 overflows at 65,504.",
            "Resume from a checkpoint before it, with a lower learning rate, a warm-up and "
            "gradient clipping.",
            "If it is NaN from the first step, or always at one step, check that batch for NaN "
            "and for labels that are all ignored. `torch.autograd.set_detect_anomaly(True)` "
            "names the operation.",
        ),
        signs=(
            Sign(
                "(|train|training|total|avg|avr|average|mean|running|epoch|step|batch|lm)loss "
                "(|tensor|is )nan",
                Weight.SYMPTOM,
                line=r"(?i)loss\W{1,5}(tensor\(|is )?nan\b(?! ?[a-z_]*[:=] ?(0|false)$)",
                unless=r"^(?!.*train).*\b(val|valid|validation|eval|test|best)\W?loss",
                undone_by=FINITE_LOSS,
            ),
            # transformers logs a NaN loss as 0.
            Sign("'loss': 0.0, 'grad_norm': nan", Weight.SYMPTOM, undone_by=FINITE_LOSS),
            "Loss is (nan|inf), stopping training",
            "(Current loss scale already at minimum|Minimum loss scale reached)",
            "(Loss became infinite or NaN|Model diverged with loss = NaN|NaN loss during training)",
            "(found NaN in local (forward loss|grad norm)|Unexpected result (nan|inf))",
            "(returned nan values in its|Invalid loss, terminating training|Training has diverged)",
            Sign(
                "((NaN|non-finite|infinite) (|in |detected in |or Inf )(loss|losses|gradients)|"
                "(loss|gradients) (is|are|became|contains) (NaN|inf|infinite|not finite|"
                "non-finite)|from `parameters` is non-finite|Tensor had (NaN|Inf) values)",
                line=r"^[\w.]*(Error|Exception)\b",
            ),
            Sign("(grad norm|grad_norm|gradient norm) is (nan|inf|not finite)", line=IN_AN_ERROR),
            "(FloatingPointError: gradients are Nan/Inf|grad_scale is too small, exiting)",
            "Too many grads were not finite",
            Sign("reducing loss scale to 0.0", line=r"to 0\.0$", is_fallback=True),
            # YOLO prints its losses as a table, after the epoch and the memory.
            Sign(
                "nan nan nan",
                Weight.SYMPTOM,
                line=r"\d/\d+ +[\d.]+G +nan",
                undone_by=r"\dG +\d+\.\d",
            ),
            Sign(
                "probability tensor contains either `inf`, `nan`",
                Weight.SYMPTOM,
                line="^RuntimeError: ",
            ),
        ),
    ),
)
