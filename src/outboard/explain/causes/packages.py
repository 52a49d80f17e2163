"""Faults of a Python environment: its packages, their libraries, and building them."""

from outboard.explain.causes.base import IN_AN_ERROR, Cause, Sign, Weight

# Many packages try a compiled part, and go on without it.
_OPTIONAL = r"warning\W|\bwarn\b|dlerror|NCCL INFO|Failed to load image Python extension"
_GPU_BUILD = (
    "(nvcc|cuda|cpp_extension|triton|flash(-|_)attn|xformers|llama(-|_)cpp|deepspeed|vllm|apex|mmcv"
    "|detectron|rasteriz|simple(-|_)knn|torch(-|_)(scatter|sparse)|transformer(-|_)engine|mamba)"
)
# As Python prints a frame, or as Rich does.
_LAST_FRAME_IN_A_PACKAGE = (
    r'(File ".*-packages.*\n(.*\n){1,2}|-packages.*:\d+ in .*\n((?!.*:\d+ in ).*\n)*)'
)

CAUSES = (
    Cause(
        "package-mismatch",
        "Installed packages do not fit each other: one was made for another version of torch, or "
        "of a library that it uses.",
        fault="environment",
        retry="no",
        remedies=(
            "Reinstall the package that the error names, in the version made for the installed "
            "torch. To compile it: `pip install --force-reinstall --no-deps --no-cache-dir "
            "--no-build-isolation --no-binary NAME NAME`.",
            "Or install the versions that the project names, in a new environment and with one "
            "command. `pip check` lists those that conflict.",
        ),
        signs=(
            Sign(
                "undefined symbol: _Z(|N|NK|NR|TIN|TVN)(3c10|2at|5torch|6caffe2|10tensorflow|4absl|"
                "3tsl)…",
                unless=_OPTIONAL,
            ),
            Sign("operator (torchvision|torchaudio)::… does not exist", unless=_OPTIONAL),
            Sign(
                "undefined symbol",
                Weight.SYMPTOM,
                line="Error: |lookup error",
                unless=_OPTIONAL + "|symbol: nvml",
            ),
            "(Couldn't load custom C++ ops|partially initialized module 'torchvision' has no)",
            "Could not run '(torchvision|torchaudio|xformers|torch_scatter|torch_sparse)::… with "
            "arguments from the 'CUDA' backend",
            Sign("No such operator (xformers|torchvision|torchaudio)…", unless=_OPTIONAL),
            Sign("wasn't (build|built) with CUDA support", amid="No operator found for"),
            Sign(
                "'_OpNamespace' '_(C|moe_C|C_cache_ops|vllm_fa#_C)' object has no",
                line=IN_AN_ERROR + "|Error in calling custom op",
            ),
            Sign(
                "(Not compiled with (GPU|CUDA) support|is not compiled with GPU support|"
                "implementation for device cuda:# not found)",
                line=IN_AN_ERROR,
            ),
            "(ValueError: numpy.(dtype|ndarray|ufunc) size changed|"
            "RuntimeError: Numpy is not available)",
            "(ImportError: numpy.(core|_core).multiarray failed to import|Descriptors cannot (|"
            "not )"
            "be created directly)",
            Sign("version `(GLIBC|GLIBCXX|CXXABI)_#' not found", unless=_OPTIONAL),
            Sign("DLL load failed", Weight.SYMPTOM, unless=_OPTIONAL + "|paging file"),
            "(but this version of jax requires version|is newer than and incompatible with jax|"
            "Mismatched PJRT plugin PJRT API version|Unexpected PJRT_… size: expected)",
            "(is used but incompatible. Please install|is required for a normal functioning of "
            "this module, but found|PyTorch version mismatch! DeepSpeed ops were compiled)",
            # In the program's own code this can be a typing mistake.
            Sign(
                "ImportError: cannot import name",
                near=_LAST_FRAME_IN_A_PACKAGE + r"ImportError: cannot import [^(]*\(.*-packages",
            ),
            Sign("cannot import name 'builder' from 'google.protobuf.internal'", unless=_OPTIONAL),
            Sign(
                "AttributeError: module '(torch|jax|jaxlib|numpy|tensorflow|keras|triton|"
                "ml_dtypes)…' has no attribute",
                Weight.SYMPTOM,
                near=r"-packages.*, in <module>\n(.*\n){1,2}AttributeError: module",
            ),
            Sign(
                "(requires|require|needs) (|a |the )(|newer |latest )(|version of )(torch|PyTorch|"
                "transformers|"
                "accelerate|bitsandbytes|flash_attn|triton|numpy|jax|TensorFlow|peft|deepspeed)…",
                Weight.SYMPTOM,
                line=r"^\w*Error: .*([<>]=? ?\d|\d or (higher|later|newer)|(newer|latest) version)",
            ),
            Sign(
                "(was|were) (compiled|built) (against|with|for) (|a different version of )(PyTorch|"
                "torch)",
                Weight.SYMPTOM,
                line=IN_AN_ERROR,
                unless=_OPTIONAL,
            ),
            "Detected incompatible Protobuf Gencode",
            "You can update Transformers with the command",
            Sign(
                "(cannot import name '(_C|_ext)' from|NameError: name '_C' is not defined)",
                line=IN_AN_ERROR,
            ),
            Sign(
                "Please (upgrade|update|downgrade) (|your |to )(torch|PyTorch|transformers|"
                "accelerate|bitsandbytes|flash(-|_)attn|vllm|jax|jaxlib|peft|triton|protobuf|numpy|"
                "TensorFlow|deepspeed)",
                Weight.SYMPTOM,
                line=IN_AN_ERROR,
                unless=_OPTIONAL,
            ),
            Sign(
                "(libtorch_cuda|libtorch_cuda_cu|libtorch_cuda_cpp|"
                "libc10_cuda).so: cannot open shared object",
                line=IN_AN_ERROR,
                unless=_OPTIONAL,
            ),
            Sign(
                "(Cannot find DGL C++ graphbolt library|Could not load this library: … libtorch…so|"
                "The specified procedure could not be found)",
                line=IN_AN_ERROR,
                unless=_OPTIONAL,
            ),
            "require users to upgrade torch to at least",
            Sign(
                "No module named '…(_C|_ext|_cuda)'",
                line=r"^(ModuleNotFound|Import)Error: No module named '(?!torch\.)"
                r"(\w+\.(_C|_ext)|flash_attn\w*_cuda)'",
            ),
            Sign(
                "No module named '(torch|torchvision|jax|jaxlib|tensorflow|keras|transformers|"
                "diffusers|triton|numpy|vllm)…",
                Weight.SYMPTOM,
                line=r"^ModuleNotFoundError: No module named '\w+\.",
                near=r'-packages.*\bin <module>\n((?!.*(File "|\.py\S* in )).*\n){1,8}ModuleNotF',
            ),
            "(miss in module _ext|AttributeError: _ARRAY_API not found|Version tag does not match)",
            Sign("was a deprecated alias for the builtin", amid="module 'numpy' has no attribute"),
            "DeepSpeed ops were compiled and installed with a different version",
            "(`.to` is not supported for `4-bit` or `8-bit`|is Keras 3, but this is not yet "
            "supported)",
            Sign("Error loading … torch lib … dll or one of its dependencies", Weight.SYMPTOM),
        ),
        is_survivable=True,
    ),
    Cause(
        "kernel-build-failed",
        "A GPU kernel or a native extension could not be compiled.",
        fault="environment",
        retry="no",
        remedies=(
            "Install a prebuilt wheel for this torch and CUDA, if the package has one.",
            "Read the compiler's first error, which is above the traceback. A build needs a C++ "
            "compiler that this CUDA supports, `ninja`, Python's headers and the toolkit of "
            "`torch.version.cuda`.",
            "Then delete what is left of it: `~/.cache/torch_extensions` and `~/.triton/cache`.",
        ),
        signs=(
            "(Error building extension|Error compiling objects for extension)",
            Sign("(nvcc fatal|nvcc error)", line=r"nvcc (fatal|error) +:"),
            Sign("ld: cannot find -l(cuda|cudart|curand|cublas|aio|cufile)"),
            "(Failed to find C compiler|No working C++ compiler found|Compiler: cl is not found|"
            "Ninja is required to load C++ extensions|libcuda.so cannot found)",
            "(CppCompileError: C++ compile error|Cannot find a working triton installation)",
            Sign(
                "CalledProcessError: Command", line=r"(main|cuda_utils|launcher)\.c\b|ptxas|'ninja'"
            ),
            "(PassManager::run failed|Internal Triton PTX codegen error|ptxas failed with error)",
            "(ptxas exited with non-zero error code|NVRTC_ERROR_COMPILATION|nvrtc: error|"
            "Ninja build failed|triton.compiler.errors.CompilationError)",
            Sign("JIT compilation failed", line=r"Error|\[\[|^JIT"),
            "(unsupported GNU version|unsupported Microsoft Visual Studio version)",
            "error: command …nvcc(|.exe)' failed",
            "(Unable to JIT load the … op|object has no attribute 'ds_opt_(adam|adagrad|lion)')",
            Sign("so: cannot open shared object file", line="ImportError: .*torch_extensions"),
            Sign(
                "(Failed building wheel for|Failed to build installable wheels|ninja: build "
                "stopped|fatal error: Python.h|Microsoft Visual C++ # or greater is required)",
                amid=_GPU_BUILD,
            ),
            Sign("Setting up PyTorch plugin … Failed", line="Failed!"),
            Sign("CalledProcessError: Command '['(where', 'cl|which', 'c++)"),
            "(Could not find MSVC/GCC/CLANG installation|cupy.cuda.compiler.CompileException|"
            "nvcc compilation of … failed)",
            "(PTX JIT compilation failed|CUDA_ERROR_INVALID_PTX)",
            Sign("CompilationError: at #", line=r"CompilationError: at \d+:\d+"),
            "(InvalidCxxCompiler|Failed to compile PTX|Failed to compile generated PTX)",
            Sign(
                "error: command … failed with exit (code|status)",
                amid="(nvcc|cpp_extension)",
                line="gcc|g\\+\\+|cl\\.exe|c\\+\\+",
            ),
            "(error|errors) detected in the compilation of",
            Sign("IndexError: map::at", amid="triton"),
            "(Compiling the CUDA compiler identification source file|NVRTC_ERROR_INVALID_OPTION)",
        ),
        weight=Weight.SYMPTOM,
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
            "RET_CHECK failure … dnn != nullptr",
            "(cudaGetErrorString|cudaGetErrorName) symbol not found",
            "Unable to load (cuDNN|cuBLAS|cuSPARSE|cuSOLVER|cuFFT|cuPTI|CUDA). Is it installed",
            Sign(
                "(Found (CUDA|cuDNN|cuBLAS|cuSOLVER|cuFFT|cuSPARSE|"
                "cuPTI) version #, but JAX was built "
                "against|Outdated (CUDA|cuDNN|cuBLAS|cuSOLVER|cuFFT|cuSPARSE|"
                "cuPTI) installation found)",
                is_fallback=True,
            ),
            "(CUDA Setup failed despite GPU being available|"
            "Invalid handle. Cannot load symbol (cudnn|cublas)…)",
            Sign("Cannot dlopen some GPU libraries", Weight.BYSTANDER, is_fallback=True),
            Sign("CUDA_PATH is set but CUDA wasn't able to be loaded", is_fallback=True),
            Sign(
                "(Failed to create CUDAExecutionProvider|(LoadLibrary failed with error|"
                "Failed to load "
                "library) … onnxruntime_providers_cuda)",
                Weight.SYMPTOM,
            ),
            Sign(
                "(cudnn|cublas|cublasLt|cudart|cufft|cusparse|cusolver|curand|nvrtc)(|_ops|_cnn|"
                "_graph)(|_infer)64_#.dll",
                Weight.SYMPTOM,
                line=IN_AN_ERROR + r".*(?i:not|fail|unable)",
                unless="dso_loader|dlerror|warn",
            ),
            "(Cannot load cudnn shared library|third-party dynamic library … that Paddle depends "
            "on)",
            "(failed to open (|lib)nvrtc-builtins…|Could not locate zlibwapi.dll)",
            "Library (cudart|cublasLt|nvrtc|cuda) is not initialized",
            Sign(
                "(Could not (find|load|locate)|Unable to (load|find)|Failed to (load|find)|"
                "Can't find) (|the |library |dynamic library |shared library )(|lib)(cudnn|cublas|"
                "cudart|nvrtc|cusparse)…",
                Weight.SYMPTOM,
                line=IN_AN_ERROR,
                unless="dso_loader|dlerror|warn",
            ),
            "(Required library version not found: libbitsandbytes_cuda#|"
            "Configured CUDA binary not found|libbitsandbytes_cpu.so: undefined symbol)",
            "Could not load symbol (cublas|cudnn)…",
            "PTX JIT compiler library not found",
            Sign("ProviderSharedLibrary::Ensure] Failed to load library", Weight.SYMPTOM),
        ),
        explains=("package-mismatch",),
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
            Sign("is only supported on CUDA # and above", line=IN_AN_ERROR),
            "version of Cuda that does not match the version used to compile Pytorch",
            Sign(
                "(No such file or directory: …/bin/nvcc|nvcc: (|command )not found|nvcc was not "
                "found)",
                Weight.SYMPTOM,
            ),
            Sign("libdevice not found at", unless="warn"),
            "(Couldn't (find|invoke) (|a suitable version of )ptxas|Failed to launch ptxas|No PTX "
            "compilation provider is available)",
            Sign("Unsupported .version #; current version is", not_amid="(LinkerError|cuLink)"),
            "(Could not find nvcc|CUDA Toolkit not found|Could NOT find CUDA missing)",
            "(No CUDA toolset found|No CMAKE_CUDA_COMPILER could be found|"
            "Triton only support CUDA)",
            Sign("newer than toolkit", line="nvlink (fatal|error)"),
        ),
        is_survivable=True,
        explains=("kernel-build-failed",),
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
                unless="Warning: ",
            ),
            "the distributed NCCL backend is not available",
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
            Sign(
                "Error while finding module specification for 'torch.distributed…",
                unless="Attribute",
            ),
        ),
        is_survivable=True,
    ),
)
