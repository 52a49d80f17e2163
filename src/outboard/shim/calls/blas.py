"""libcublas and libcublasLt. The server runs the real libraries."""

from outboard.shim.rows import BATCH, FIRST, WAIT, Call

_X, _Y = "DevPtr x, int incx", "DevPtr y, int incy"
_A, _B, _C = (f"DevPtr {name}, int ld{name}" for name in "abc")
_GEMM = "int transa, int transb, int m, int n, int k, Scalar[N] alpha, {}, {}, Scalar[N] beta, {}"
_TRSM = f"int side, int fill, int trans, int diag, int m, int n, Scalar[N] alpha, {_A}, {_B}"
_TYPED = [f"DevPtr {name}, int {name}_type, int ld{name}" for name in "abc"]
_COMPUTE = "int compute, int algo"


def _strided(*matrices: str) -> str:
    return (
        _GEMM.format(*(f"{text}, int64_t stride{n}" for n, text in enumerate(matrices)))
        + ", int count"
    )


_ROUTINES = {
    "axpy_v2": f"int n, Scalar[N] alpha, {_X}, {_Y}",
    "scal_v2": f"int n, Scalar[N] alpha, {_X}",
    "copy_v2": f"int n, {_X}, {_Y}",
    "dot_v2": f"int n, {_X}, {_Y}, Result[N] result",
    "nrm2_v2": f"int n, {_X}, Result[N] result",
    "asum_v2": f"int n, {_X}, Result[N] result",
    "gemv_v2": f"int trans, int m, int n, Scalar[N] alpha, {_A}, {_X}, Scalar[N] beta, {_Y}",
    "geam": f"int transa, int transb, int m, int n, Scalar[N] alpha, {_A}, Scalar[N] beta, {_B}, "
    f"{_C}",
    "trsm_v2": _TRSM,
    "trsmBatched": f"{_TRSM}, int count",
    "gemm_v2": _GEMM.format(_A, _B, _C),
    "gemmBatched": _GEMM.format(_A, _B, _C) + ", int count",
    "gemmStridedBatched": _strided(_A, _B, _C),
}
_COMPLEX_ROUTINES = {name: text for name, text in _ROUTINES.items() if "Result" not in text}
_COMPLEX_ROUTINES |= dict.fromkeys(("dotu_v2", "dotc_v2"), _ROUTINES["dot_v2"])


def _routine(name: str, signature: str, scalar_bytes: int) -> Call:
    return Call(
        f"cublas{name}", f"Blas handle, {signature}".replace("[N]", f"[{scalar_bytes}]"), FIRST
    )


_VECTOR = "int n, int item, DevPtr from, int from_step, DevPtr to, int to_step"
_MATRIX = "int rows, int columns, int item, DevPtr from, int from_step, DevPtr to, int to_step"
CALLS = (
    Call("cublasCreate_v2", "Blas* handle", WAIT, by_hand=True),
    Call("cublasDestroy_v2", "~Blas handle", BATCH),
    Call("cublasGetVersion_v2", "Blas handle, int* version", FIRST),
    Call("cublasGetCudartVersion", "", returns="size_t"),
    Call("cublasGetStatusName", "int status", returns="const char*"),
    Call("cublasGetStatusString", "int status", returns="const char*"),
    Call("cublasSetStream_v2", "Blas handle, Stream stream", BATCH, by_hand=True),
    Call("cublasGetStream_v2", "Blas handle, Stream* stream"),
    Call("cublasSetPointerMode_v2", "Blas handle, int mode", BATCH, by_hand=True),
    Call("cublasGetPointerMode_v2", "Blas handle, int* mode"),
    Call("cublasSetMathMode", "Blas handle, int mode", FIRST, by_hand=True),
    Call("cublasGetMathMode", "Blas handle, int* mode"),
    Call("cublasSetSmCountTarget", "Blas handle, int count", FIRST),
    Call("cublasSetWorkspace_v2", "Blas handle, DevPtr workspace, size_t size", FIRST),
    *(
        Call(f"cublas{way}{shape}{when}", signature + ", Stream stream" * bool(when))
        for way in ("Set", "Get")
        for shape, signature in (("Vector", _VECTOR), ("Matrix", _MATRIX))
        for when in ("", "Async")
    ),
    *(_routine(f"S{name}", signature, 4) for name, signature in _ROUTINES.items()),
    *(_routine(f"D{name}", signature, 8) for name, signature in _ROUTINES.items()),
    *(
        _routine(f"H{name.removesuffix('_v2')}", signature, 2)
        for name, signature in _ROUTINES.items()
        if "gemm" in name
    ),
    *(
        _routine(f"{letter}{name}", signature, size)
        for letter, size in (("C", 8), ("Z", 16))
        for name, signature in _COMPLEX_ROUTINES.items()
    ),
    _routine("SgemmEx", _GEMM.format(*_TYPED), 4),
    _routine(
        "DotEx",
        "int n, DevPtr x, int x_type, int incx, DevPtr y, int y_type, int incy, Result[N] result, "
        "int result_type, int execution_type",
        0,
    ),
    _routine("GemmEx", f"{_GEMM.format(*_TYPED)}, {_COMPUTE}", 0),
    _routine("GemmBatchedEx", f"{_GEMM.format(*_TYPED)}, int count, {_COMPUTE}", 0),
    _routine("GemmStridedBatchedEx", f"{_strided(*_TYPED)}, {_COMPUTE}", 0),
)

# What each kind of descriptor is made from. It lives in the client, and travels by content.
DESCRIPTORS = {
    "MatmulDesc": ", int compute, int scale",
    "MatrixLayout": ", int type, size_t rows, size_t columns, int64_t ld",
    "MatmulPreference": "",
}
LT_CALLS = (
    Call("cublasLtCreate", "Ptr* handle"),
    Call("cublasLtDestroy", "Ptr handle"),
    Call("cublasLtGetVersion", "", returns="size_t"),
    Call("cublasLtGetCudartVersion", "", returns="size_t"),
    Call("cublasLtGetStatusName", "int status", returns="const char*"),
    Call("cublasLtGetStatusString", "int status", returns="const char*"),
    Call(
        "cublasLtMatmulAlgoGetHeuristic",
        "Ptr handle, Ptr operation, Ptr a, Ptr b, Ptr c, Ptr d, Ptr preference, int count, Out[96] "
        "results, int* found",
    ),
    Call(
        "cublasLtMatmul",
        "Ptr handle, Ptr operation, Ptr alpha, DevPtr a, Ptr a_layout, DevPtr b, Ptr b_layout, Ptr "
        "beta, DevPtr c, Ptr c_layout, DevPtr d, Ptr d_layout, In[64] algo, DevPtr workspace, "
        "size_t workspace_size, Stream stream",
    ),
    *(
        Call(f"cublasLt{kind}{action}", signature)
        for kind, made_from in DESCRIPTORS.items()
        for action, signature in (
            ("Create", f"Ptr* descriptor{made_from}"),
            ("Init_internal", f"Ptr descriptor, size_t size{made_from}"),
            ("Destroy", "Ptr descriptor"),
            ("SetAttribute", "Ptr descriptor, int attribute, In[size] value, size_t size"),
            (
                "GetAttribute",
                "Ptr descriptor, int attribute, Out[size] value, size_t size, size_t* written",
            ),
        )
    ),
)
