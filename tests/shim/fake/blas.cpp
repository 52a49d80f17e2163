// A stand-in for the server's cuBLAS and cuBLASLt: a few routines, as plain loops.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <cstring>

#include "fake.h"

struct cublasContext {
  cublasPointerMode_t mode;
  cudaStream_t stream;
};

namespace {

struct Layout {
  uint64_t rows, columns;
  int64_t ld;
};
struct Operation {
  int transa;
  const float* bias;
};

// A scalar on the host is read at the call, and one on the device when the work runs.
template <typename T>
std::function<T()> scalar(cublasHandle_t handle, const T* value) {
  if (handle && handle->mode == CUBLAS_POINTER_MODE_DEVICE) return [=] { return *value; };
  return [now = *value] { return now; };
}

cublasStatus_t queue(cublasHandle_t handle, std::function<void()> job) {
  return fake_queue(job, handle ? handle->stream : nullptr) ? CUBLAS_STATUS_EXECUTION_FAILED
                                                            : CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t gemm(cublasHandle_t handle, int transa, int m, int n, int k, const T* alpha,
                    const T* a, int lda, const T* b, int ldb, const T* beta, T* c, int ldc,
                    const T* bias = nullptr) {
  if (lda < (transa ? k : m)) return CUBLAS_STATUS_INVALID_VALUE;
  return queue(handle, [=, alpha = scalar(handle, alpha), beta = scalar(handle, beta)] {
    for (int row = 0; row < m; ++row)
      for (int column = 0; column < n; ++column) {
        T sum = 0, &out = c[row + column * ldc];
        for (int i = 0; i < k; ++i)
          sum += a[transa ? i + row * lda : row + i * lda] * b[i + column * ldb];
        out = alpha() * sum + (beta() ? beta() * out : 0) + (bias ? bias[row] : 0);
      }
  });
}

template <typename T, typename V>
cublasStatus_t give(T* result, V value) {
  return *result = T(value), CUBLAS_STATUS_SUCCESS;
}

}  // namespace

cublasStatus_t cublasCreate(cublasHandle_t* handle) { return give(handle, new cublasContext{}); }
cublasStatus_t cublasDestroy(cublasHandle_t) { return CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return give(&handle->stream, stream);
}
cublasStatus_t cublasSetPointerMode(cublasHandle_t handle, cublasPointerMode_t mode) {
  return give(&handle->mode, mode);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t,
                           int m, int n, int k, const float* alpha, const float* a, int lda,
                           const float* b, int ldb, const float* beta, float* c, int ldc) {
  return gemm(handle, transa, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t,
                            int m, int n, int k, const void* alpha, const void* a, cudaDataType,
                            int lda, const void* b, cudaDataType, int ldb, const void* beta,
                            void* c, cudaDataType, int ldc, cublasComputeType_t compute,
                            cublasGemmAlgo_t) {
  using D = const double*;
  if (compute != CUBLAS_COMPUTE_64F) return CUBLAS_STATUS_NOT_SUPPORTED;
  return gemm(handle, transa, m, n, k, D(alpha), D(a), lda, D(b), ldb, D(beta),
              static_cast<double*>(c), ldc);
}

cublasStatus_t cublasSdot(cublasHandle_t handle, int n, const float* x, int incx, const float* y,
                          int incy, float* result) {
  const cublasStatus_t status = queue(handle, [=] {
    *result = 0;
    for (int i = 0; i < n; ++i) *result += x[i * incx] * y[i * incy];
  });
  if (handle->mode == CUBLAS_POINTER_MODE_HOST) cuCtxSynchronize();
  return status;
}

size_t cublasLtGetVersion() { return 130100; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return give(handle, new int); }
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* made, cublasComputeType_t,
                                        cudaDataType_t) {
  return give(made, new Operation{});
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* made) {
  return give(made, new int);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* made, cudaDataType, uint64_t rows,
                                          uint64_t columns, int64_t ld) {
  return give(made, new Layout{rows, columns, ld});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t own,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t size) {
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSA)
    std::memcpy(&reinterpret_cast<Operation*>(own)->transa, value, size);
  if (attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER)
    std::memcpy(&reinterpret_cast<Operation*>(own)->bias, value, size);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutGetAttribute(cublasLtMatrixLayout_t own,
                                                cublasLtMatrixLayoutAttribute_t, void* value,
                                                size_t size, size_t* written) {
  std::memcpy(value, &reinterpret_cast<Layout*>(own)->ld, size);
  return give(written, 8);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* found) {
  results[0] = {{{7}}};
  return give(found, 1);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t described, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void*,
                              cublasLtMatrixLayout_t, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algo, void*, size_t, cudaStream_t) {
  using F = const float*;
  const Operation operation = *reinterpret_cast<Operation*>(described);
  const Layout left = *reinterpret_cast<Layout*>(a_layout),
               right = *reinterpret_cast<Layout*>(b_layout),
               out = *reinterpret_cast<Layout*>(d_layout);
  if (algo && algo->data[0] != 7) return CUBLAS_STATUS_INVALID_VALUE;
  return gemm(nullptr, operation.transa, out.rows, out.columns, right.rows, F(alpha), F(a), left.ld,
              F(b), right.ld, F(beta), static_cast<float*>(d), out.ld, operation.bias);
}
