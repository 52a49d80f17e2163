// Loading and launching kernels. A launch is counted, may be recorded, and does nothing.
#include <cuda.h>
#include <nvrtc.h>

#include <utility>

#include "state.h"

using namespace stand_in;

struct CUmod_st {
  const void* unread_image;
  Layouts layouts;
};
struct CUfunc_st {
  CUmodule module;
  std::string name;

  const Layout& layout() const {
    const Lock lock(mutex);
    if (module->unread_image)
      module->layouts = layouts_in(std::exchange(module->unread_image, nullptr));
    return module->layouts[name];
  }
};

namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local Configuration pushed;
auto& registered = *new std::map<const void*, CUfunction>;  // By stub, and only when recording.

void record_launch(CUfunction function, dim3 grid, dim3 block, size_t shared_bytes,
                   void** arguments, void** extra = nullptr) {
  std::vector parts{bytes_of(grid), bytes_of(block), bytes_of(shared_bytes)};
  for (const auto& [offset, size] : function->layout())
    parts.emplace_back(arguments ? (char*)*arguments++ : (char*)extra[1] + offset, size);
  record(function->name, parts);
}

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

void** __cudaRegisterFatBinary(void* wrapper) {
  return reinterpret_cast<void**>(new CUmod_st{static_cast<void**>(wrapper)[1]});
}

void __cudaRegisterFunction(CUmodule module, const void* stub, char*, const char* name) {
  if (is_recording()) registered[stub] = new CUfunc_st{module, name};
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  return *kernel = stub, cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  return pushed = {grid, block, shared_bytes, stream}, 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       void* stream) {
  *grid = pushed.grid, *block = pushed.block, *shared_bytes = pushed.shared_bytes;
  return *static_cast<cudaStream_t*>(stream) = pushed.stream, cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  if (is_recording()) record_launch(registered.at(stub), grid, block, shared_bytes, arguments);
  return launch(stream);
}

}  // extern "C"

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return __cudaLaunchKernel(stub, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                                        size_t shared_bytes, cudaStream_t stream) {
  return __cudaLaunchKernel(stub, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* stub, void** arguments) {
  return __cudaLaunchKernel(stub, c->gridDim, c->blockDim, arguments, c->dynamicSmemBytes,
                            c->stream);
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared_bytes, CUstream stream,
                        void** arguments, void** extra) {
  if (is_recording())
    record_launch(function, {gx, gy, gz}, {bx, by, bz}, shared_bytes, arguments, extra);
  return CUresult(launch(stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments,
                          void** extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, arguments, extra);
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
  cudaFuncAttributes all;
  cudaFuncGetAttributes(&all, nullptr);
  *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK           ? all.maxThreadsPerBlock
           : name == CU_FUNC_ATTRIBUTE_NUM_REGS                      ? all.numRegs
           : name == CU_FUNC_ATTRIBUTE_PTX_VERSION                   ? all.ptxVersion
           : name == CU_FUNC_ATTRIBUTE_BINARY_VERSION                ? all.binaryVersion
           : name == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? all.maxDynamicSharedSizeBytes
                                                                     : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* size) {
  if (index >= function->layout().size()) return CUDA_ERROR_INVALID_VALUE;
  return std::tie(*offset, *size) = function->layout()[index], CUDA_SUCCESS;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return *blocks = 2, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel,
                                                                   int threads, size_t bytes,
                                                                   unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, bytes);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction function,
                                                              int threads, size_t bytes, unsigned) {
  return CUresult(cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, bytes));
}

CUresult cuModuleLoad(CUmodule* module, const char*) {
  return *module = new CUmod_st{}, CUDA_SUCCESS;
}
CUresult cuModuleLoadData(CUmodule* module, const void*) { return cuModuleLoad(module, ""); }
// This one is the shim's server's, which asks for layouts.
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return *module = new CUmod_st{nullptr, layouts_in(image)}, CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return *function = new CUfunc_st{module, name}, CUDA_SUCCESS;
}

// PyTorch compiles its rarer kernels at their first use. Nobody looks at the result.
nvrtcResult nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram, size_t* size) { return *size = 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram, size_t* size) { return *size = 1, NVRTC_SUCCESS; }
