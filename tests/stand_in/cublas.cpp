// The calls of cuBLAS whose answers PyTorch reads, and the products that are recorded.
// Its headers need a wheel that torch does not bring, so handles are plain pointers here.
#include "state.h"

using namespace stand_in;

namespace {

using Descriptor = std::map<int, std::string>;  // Its attributes, and at -1 what it was made from.

template <typename... Values>
int product(const char* name, const void* alpha, const void* beta, size_t scalar_bytes,
            const Values&... values) {
  if (is_recording())
    record(name, {{(char*)alpha, scalar_bytes}, {(char*)beta, scalar_bytes}, bytes_of(values)...});
  return 0;
}

size_t scalar_bytes(int compute) { return compute == 64 ? 2 : 4; }

template <typename... Values>
int make_descriptor(Descriptor** made, const Values&... values) {
  if (is_recording())
    *made = new Descriptor{{-1, (std::string() + ... + std::string(bytes_of(values)))}};
  return 0;
}

}  // namespace

#define GEMM int transa, int transb, int m, int n, int k, const void *alpha
#define SHAPE transa, transb, m, n, k

extern "C" {

// A new handle takes memory, so it cannot be made during a capture.
int cublasCreate_v2(void** handle) {
  constexpr int kNotInitialized = 1;
  *handle = new_handle<void*>();
  return enter_outside_capture() ? kNotInitialized : 0;
}

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a, void* b, void* c,
                                   void* d, void* preference, int room, void* results, int* count) {
  return *count = 1, 0;
}

int cublasSgemm_v2(void*, GEMM, void* a, int lda, void* b, int ldb, void* beta, void* c, int ldc) {
  return product(__func__, alpha, beta, 4, SHAPE, a, lda, b, ldb, c, ldc);
}

int cublasSgemmStridedBatched(void*, GEMM, void* a, int lda, long a_step, void* b, int ldb,
                              long b_step, void* beta, void* c, int ldc, long c_step, int count) {
  return product(__func__, alpha, beta, 4, SHAPE, a, lda, a_step, b, ldb, b_step, c, ldc, c_step,
                 count);
}

int cublasGemmEx(void*, GEMM, void* a, int a_type, int lda, void* b, int b_type, int ldb,
                 void* beta, void* c, int c_type, int ldc, int compute, int algo) {
  return product(__func__, alpha, beta, scalar_bytes(compute), SHAPE, a, a_type, lda, b, b_type,
                 ldb, c, c_type, ldc, compute, algo);
}

int cublasLtMatmulDescCreate(Descriptor** made, int compute, int scale) {
  return make_descriptor(made, compute, scale);
}

int cublasLtMatrixLayoutCreate(Descriptor** made, int type, long rows, long columns, long ld) {
  return make_descriptor(made, type, rows, columns, ld);
}

int cublasLtMatmulDescSetAttribute(Descriptor* own, int attribute, const char* value, size_t size) {
  if (is_recording()) (*own)[attribute].assign(value, size);
  return 0;
}

int cublasLtMatmul(void*, Descriptor* operation, void* alpha, void* a, Descriptor* a_layout,
                   void* b, Descriptor* b_layout, void* beta, void* c, Descriptor* c_layout,
                   void* d, Descriptor* d_layout, void*, void* workspace, size_t workspace_size) {
  if (!is_recording()) return 0;
  std::vector<std::string_view> parts;
  for (const Descriptor* each : {operation, a_layout, b_layout, c_layout, d_layout})
    for (const auto& [attribute, value] : *each)
      parts.insert(parts.end(), {bytes_of(attribute), value});
  record("descriptors", parts);
  return product(__func__, alpha, beta, 4, a, b, c, d, workspace, workspace_size);
}

}  // extern "C"
