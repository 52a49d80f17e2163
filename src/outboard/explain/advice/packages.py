"""Advice for packages that do not fit each other, or do not compile."""

from outboard.explain.causes.base import Advice

ADVICE = (
    Advice(
        "cuda-library-conflict",
        "Under bitsandbytes",
        "CUDA Setup failed despite",
        ("Run `pip install -U bitsandbytes`: old releases miss torch's own CUDA libraries.",),
    ),
    Advice(
        "cuda-library-conflict",
        "Under JAX",
        "(jaxlib|XlaRuntimeError|jax/_src|jax._src|but JAX was built|Is it installed)",
        (
            'Run `pip install -U "jax[cuda12]"`, which brings the CUDA and cuDNN that it needs, '
            "and unset `LD_LIBRARY_PATH`.",
            "If the GPU is nearly full, cuDNN cannot start either: set "
            "`XLA_PYTHON_CLIENT_PREALLOCATE=false`.",
        ),
        is_whole=True,
    ),
    Advice(
        "cuda-library-conflict",
        "Under TensorFlow",
        "(Cannot dlopen some GPU libraries|Loaded runtime CuDNN library)",
        (
            'Run `pip install -U "tensorflow[and-cuda]"`, which brings the CUDA and cuDNN that it '
            "needs, and take other copies off `LD_LIBRARY_PATH`.",
        ),
        is_whole=True,
    ),
    Advice(
        "cuda-library-error",
        "Under JAX",
        "(jaxlib|XlaRuntimeError|JaxRuntimeError|jax/_src|jnp.linalg)",
        (
            "Set `XLA_PYTHON_CLIENT_PREALLOCATE=false`: JAX may have left the library no memory.",
            'Run `pip install -U "jax[cuda12]"`, and unset `LD_LIBRARY_PATH`, so that it gets the '
            "libraries that it was built for.",
        ),
        is_whole=True,
        summary="A CUDA library failed under JAX. Usually it had no memory, or is another version.",
    ),
    Advice(
        "cuda-library-error",
        "Under TensorFlow",
        "(tensorflow.python|tensorflow/python|Failed to get convolution algorithm|Blas … launch "
        "failed|DNN library is not found)",
        (
            "Set `TF_FORCE_GPU_ALLOW_GROWTH=true`, and end other programs on this GPU: TensorFlow "
            "may have left the library no memory.",
            "Install the CUDA and cuDNN of this TensorFlow: `tensorflow[and-cuda]` brings them.",
        ),
        is_whole=True,
        summary="A CUDA library failed under TensorFlow. Usually it had no memory, or is another "
        "version.",
    ),
    Advice(
        "cuda-toolkit-mismatch",
        "Under JAX or TensorFlow",
        "(libdevice not found|ptxas … XLA|XlaRuntimeError|Failed to launch ptxas)",
        (
            "Install `nvidia-cuda-nvcc-cu12`, or set "
            "`XLA_FLAGS=--xla_gpu_cuda_data_dir=FOLDER` to a toolkit that has `nvvm/libdevice`.",
        ),
        is_whole=True,
        summary="XLA needs parts of a CUDA toolkit to compile, and found none that fit.",
    ),
    Advice(
        "package-mismatch",
        "For torchvision or torchaudio",
        "(operator torch(vision|audio)::|Couldn't load custom C++ ops|module 'torchvision' has no|"
        "Could not run 'torch(vision|audio)|libtorchaudio.so: undefined)",
        (
            "Reinstall torch, torchvision and torchaudio with one `pip install --force-reinstall`, "
            "from one index, so that their versions and their CUDA agree.",
        ),
    ),
    Advice(
        "package-mismatch",
        "For flash-attn",
        "flash_attn…so: undefined symbol",
        (
            "Install the flash-attn wheel whose name has this torch, CUDA and C++ ABI, from its "
            "releases. Or compile it: `FLASH_ATTENTION_FORCE_BUILD=TRUE pip install "
            "--force-reinstall --no-deps --no-cache-dir --no-build-isolation flash-attn`.",
        ),
    ),
    Advice(
        "package-mismatch",
        "For xformers",
        "(No such operator xformers|xFormers wasn't|Could not run 'xformers)",
        (
            "Install xformers and torch with one command, from PyTorch's index for your CUDA. Or "
            "remove xformers: most programs then use PyTorch's own attention.",
        ),
    ),
    Advice(
        "package-mismatch",
        "If the error names what to upgrade",
        "(You can update Transformers|Please (upgrade|update|downgrade|install … #)|users to "
        "upgrade torch)",
        ("Install the version that the error asks for, and then run `pip check`.",),
        not_amid="(jaxlib|undefined symbol)",
        is_whole=True,
    ),
    Advice(
        "package-mismatch",
        "For NumPy",
        "(size changed, may indicate binary|Numpy is not available|multiarray failed to "
        "import|_ARRAY_API not found|removed in the NumPy 2)",
        ('Run `pip install "numpy<2"`, or upgrade the package that was built for NumPy 1.',),
        is_whole=True,
    ),
    Advice(
        "package-mismatch",
        "For the C++ library",
        "version `(GLIBCXX|CXXABI)_#' not found",
        (
            "Give it a newer libstdc++: `conda install -c conda-forge libstdcxx-ng`, or load a "
            "newer GCC's module.",
        ),
        is_whole=True,
    ),
    Advice(
        "package-mismatch",
        "For the C library",
        "version `GLIBC_#' not found",
        (
            "The system is older than that wheel. Use an older wheel, build it here, or a "
            "container.",
        ),
        is_whole=True,
    ),
    Advice(
        "package-mismatch",
        "If one package asks for another's version",
        "(ImportError: cannot import name|AttributeError: module|"
        "version of jax requires|incompatible with jax|"
        "is used but "
        "incompatible|required for a normal functioning|Descriptors cannot|PJRT)",
        (
            "Upgrade the package that makes the import, or go back to the version of the other "
            "that it was made for. `pip check` lists those that conflict.",
        ),
        is_whole=True,
    ),
    Advice(
        "kernel-build-failed",
        "If libcuda is not found",
        "(cannot find -lcuda|libcuda.so cannot found)",
        (
            "Show the linker the driver's library: add the toolkit's `lib64/stubs` to "
            "`LIBRARY_PATH`, or set `TRITON_LIBCUDA_PATH` to a folder that has `libcuda.so`.",
        ),
    ),
    Advice(
        "kernel-build-failed",
        "If Python.h is not found",
        "Python.h: No such file",
        ("Install this Python's headers: `python3-dev`, or `python3-devel`.",),
    ),
    Advice(
        "kernel-build-failed",
        "If Windows has no compiler",
        "(Cannot find compiler 'cl.exe'|Compiler: cl is not found|Visual C++ # or greater)",
        ("Install Visual Studio's C++ build tools, and build in its x64 Native Tools prompt.",),
    ),
    Advice(
        "kernel-build-failed",
        "If there is no compiler",
        "(Failed to find C compiler|No working C++ compiler|(gcc|g++|c++): (|command )not found)",
        ("Install or load GCC, and set `CC` and `CXX` to it.",),
    ),
    Advice(
        "kernel-build-failed",
        "If GCC is too new",
        "unsupported GNU version! gcc versions later than #",
        ("Use GCC {number} or earlier: set `CC`, `CXX` and `CUDAHOSTCXX` to it.",),
    ),
    Advice(
        "kernel-build-failed",
        "If ninja is missing",
        "Ninja is required",
        ("Run `pip install ninja`, and activate the environment, so that it is on `PATH`.",),
    ),
    Advice(
        "kernel-build-failed",
        "Under DeepSpeed",
        "(ds_opt_adam|cpu_adam|fused_adam|Unable to JIT load)",
        (
            "Run `ds_report`, which shows what each op lacks: most often a toolkit of torch's CUDA "
            'version. `"torch_adam": true` among the optimizer\'s `params` needs no build.',
        ),
    ),
    Advice(
        "kernel-build-failed",
        "If Triton's own compiler failed",
        "(PassManager::run failed|Triton PTX codegen error|ptxas failed|triton.compiler.errors)",
        (
            "Use the Triton that this torch installs, and the newest torch that you can. Before "
            "Ampere, many of its kernels do not compile: use fp16, or turn them off.",
            "`TORCH_COMPILE_DISABLE=1` runs without `torch.compile`.",
        ),
        is_whole=True,
    ),
    Advice(
        "wrong-python-env",
        "During `pip install`",
        "(Getting requirements to build|pip-build-env)",
        ("Install torch first, and then the package with `pip install --no-build-isolation`.",),
        is_whole=True,
        summary="pip builds the package in an environment of its own, which does not have torch.",
    ),
    Advice(
        "package-mismatch",
        "For a TensorRT engine",
        "Version tag does not match",
        ("Build the engine again, with the TensorRT that runs it.",),
        is_whole=True,
    ),
    Advice(
        "package-mismatch",
        "If a DLL of torch does not load",
        "dll or one of its dependencies",
        ("Install Microsoft's newest Visual C++ Redistributable, and then torch again.",),
    ),
)
