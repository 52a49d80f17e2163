// cuBLAS's handles and copies. A handle's state is mirrored here, so that reading it never waits.
#include "core.h"

namespace outboard {
namespace {

template <typename T>
int get_state(Id handle, T Object::* field, T* result) {
  const Object* blas = find(handle, Type::kBlas);
  return !blas ? kBlasNotInitialized : result ? give(result, blas->*field) : kBlasInvalidValue;
}

// Each column of a matrix is a row of the copy, and so is each element of a vector.
int copy_columns(int rows, int columns, int item, DevPtr from, int from_step, DevPtr to,
                 int to_step, bool is_upload, std::optional<Id> stream) {
  constexpr int kMappingError = 11;
  if (rows < 0 || columns < 0 || item <= 0 || from_step <= 0 || to_step <= 0)
    return kBlasInvalidValue;
  if (ob_prepare_runtime(true)) return kBlasNotInitialized;
  const bool is_dense = from_step == rows && to_step == rows;
  const size_t width = size_t(rows) * item * (is_dense ? columns : 1);
  const End target{to, size_t(to_step) * item, is_upload ? Side::kDevice : Side::kEither};
  const End source{from, size_t(from_step) * item, is_upload ? Side::kEither : Side::kDevice};
  return copy(target, source, width, is_dense ? 1 : columns, stream) ? kMappingError : 0;
}

}  // namespace
}  // namespace outboard

int ob_cublasCreate_v2(Id* handle) {
  return ob_prepare_runtime(true) ? kBlasNotInitialized : send_cublasCreate_v2(handle);
}

const char* ob_cublasGetStatusName(int status) {
  static const auto& names = *new std::map<int, const char*>{
      {0, "CUBLAS_STATUS_SUCCESS"},           {1, "CUBLAS_STATUS_NOT_INITIALIZED"},
      {3, "CUBLAS_STATUS_ALLOC_FAILED"},      {7, "CUBLAS_STATUS_INVALID_VALUE"},
      {8, "CUBLAS_STATUS_ARCH_MISMATCH"},     {11, "CUBLAS_STATUS_MAPPING_ERROR"},
      {13, "CUBLAS_STATUS_EXECUTION_FAILED"}, {14, "CUBLAS_STATUS_INTERNAL_ERROR"},
      {15, "CUBLAS_STATUS_NOT_SUPPORTED"},    {16, "CUBLAS_STATUS_LICENSE_ERROR"}};
  return names.count(status) ? names.at(status) : "unknown status";
}

size_t ob_cublasGetCudartVersion() { return kCudaVersion; }
size_t ob_cublasLtGetCudartVersion() { return kCudaVersion; }

const char* ob_cublasGetStatusString(int status) { return ob_cublasGetStatusName(status); }
const char* ob_cublasLtGetStatusName(int status) { return ob_cublasGetStatusName(status); }
const char* ob_cublasLtGetStatusString(int status) { return ob_cublasGetStatusName(status); }

int ob_cublasSetStream_v2(Id handle, Id stream) {
  if (resolve_stream(stream)) return kBlasNotInitialized;
  TRY(send_cublasSetStream_v2(handle, stream));
  return give(&state.objects[handle].stream, stream);
}

int ob_cublasSetPointerMode_v2(Id handle, int mode) {
  TRY(mode == 0 || mode == 1 ? send_cublasSetPointerMode_v2(handle, mode) : kBlasInvalidValue);
  return give(&state.objects[handle].pointer_mode, mode);
}

int ob_cublasSetMathMode(Id handle, int mode) {
  TRY(send_cublasSetMathMode(handle, mode));
  return give(&state.objects[handle].math_mode, mode);
}

int ob_cublasGetStream_v2(Id handle, Id* stream) {
  return get_state(handle, &Object::stream, stream);
}
int ob_cublasGetPointerMode_v2(Id handle, int* mode) {
  return get_state(handle, &Object::pointer_mode, mode);
}
int ob_cublasGetMathMode(Id handle, int* mode) {
  return get_state(handle, &Object::math_mode, mode);
}

#define ENDS int item, DevPtr from, int from_step, DevPtr to, int to_step
#define COPIES(way, is_upload)                                                                 \
  int ob_cublas##way##Vector(int n, ENDS) {                                                    \
    return copy_columns(1, n, item, from, from_step, to, to_step, is_upload, {});              \
  }                                                                                            \
  int ob_cublas##way##VectorAsync(int n, ENDS, Id stream) {                                    \
    return copy_columns(1, n, item, from, from_step, to, to_step, is_upload, stream);          \
  }                                                                                            \
  int ob_cublas##way##Matrix(int rows, int columns, ENDS) {                                    \
    return copy_columns(rows, columns, item, from, from_step, to, to_step, is_upload, {});     \
  }                                                                                            \
  int ob_cublas##way##MatrixAsync(int rows, int columns, ENDS, Id stream) {                    \
    return copy_columns(rows, columns, item, from, from_step, to, to_step, is_upload, stream); \
  }
COPIES(Set, true)
COPIES(Get, false)
