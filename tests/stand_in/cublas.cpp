// The two calls of cuBLAS whose answers PyTorch reads. The products themselves are stubs.
// Its headers need a wheel that torch does not bring, so handles are plain pointers here.
#include "state.h"

using namespace stand_in;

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

}  // extern "C"
