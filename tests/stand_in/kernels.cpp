// Loading and launching kernels. A launch is counted, and does nothing.
#include <cuda.h>
#include <nvrtc.h>

#include "state.h"

using namespace stand_in;

namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local Configuration pushed;

cudaError_t launch(cudaStream_t stream) {
  const cudaError_t error = enqueue(stream, nullptr);
  if (panel().must_assert.load(std::memory_order_relaxed)) {
    panel().must_assert = 0;
    trip_assert();  // As on a GPU, the launch itself succeeds.
  }
  return error;
}

}  // namespace

// What nvcc makes of <<<...>>>, as declared in crt/host_runtime.h and crt/device_functions.h.
extern "C" {

void** __cudaRegisterFatBinary(void*) { return new_handle<void**>(); }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  return pushed = {grid, block, shared_bytes, stream}, 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       void* stream) {
  *grid = pushed.grid, *block = pushed.block, *shared_bytes = pushed.shared_bytes;
  return *static_cast<cudaStream_t*>(stream) = pushed.stream, cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream);
}

}  // extern "C"

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void*, void**) {
  return launch(configuration->stream);
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  return CUresult(launch(stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* configuration, CUfunction, void**, void**) {
  return CUresult(launch(configuration->hStream));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->ptxVersion = out->binaryVersion = 90;
  out->maxThreadsPerBlock = 1024;
  out->numRegs = 32;
  return cudaDeviceGetAttribute(&out->maxDynamicSharedSizeBytes,
                                cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction) {
  *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
           : name == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                           : 0;
  return CUDA_SUCCESS;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return *blocks = 2, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel,
                                                                   int threads, size_t bytes,
                                                                   unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, bytes);
}

CUresult cuModuleLoad(CUmodule* module, const char*) {
  return *module = new_handle<CUmodule>(), CUDA_SUCCESS;
}
CUresult cuModuleLoadData(CUmodule* module, const void*) { return cuModuleLoad(module, ""); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  return *function = new_handle<CUfunction>(), CUDA_SUCCESS;
}

// PyTorch compiles its rarer kernels at their first use. Nobody looks at the result.
nvrtcResult nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram, size_t* size) { return *size = 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram, size_t* size) { return *size = 1, NVRTC_SUCCESS; }
