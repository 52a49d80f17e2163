// Devices, contexts and errors, in the runtime and in the driver. Each device says it is an H100.
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

#include "state.h"

namespace stand_in {
namespace {

constexpr int kSharedMemoryBytes = 227 << 10;

std::atomic<uint32_t> contexts{0};  // A bit for each device.
std::atomic<cudaError_t> lasting_error{cudaSuccess};
thread_local cudaError_t last_error = cudaSuccess;

// As with a real driver, a child that is forked after this cannot use CUDA.
cudaError_t initialize() {
  static const int once =
      pthread_atfork(nullptr, nullptr, [] { lasting_error = cudaErrorInitializationError; });
  return device_count() == 0 ? cudaErrorNoDevice : cudaError_t(once);
}

int attribute(int name) {
  static const std::map<int, int> values{
      {cudaDevAttrComputeCapabilityMajor, 9},
      {cudaDevAttrMultiProcessorCount, 132},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrMaxBlocksPerMultiprocessor, 32},
      {cudaDevAttrMaxBlockDimX, 1024},
      {cudaDevAttrMaxBlockDimY, 1024},
      {cudaDevAttrMaxBlockDimZ, 64},
      {cudaDevAttrMaxGridDimX, INT32_MAX},
      {cudaDevAttrMaxGridDimY, 65535},
      {cudaDevAttrMaxGridDimZ, 65535},
      {cudaDevAttrMaxRegistersPerBlock, 65536},
      {cudaDevAttrMaxRegistersPerMultiprocessor, 65536},
      {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, kSharedMemoryBytes},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, kSharedMemoryBytes + 1024},
      {cudaDevAttrTotalConstantMemory, 64 << 10},
      {cudaDevAttrL2CacheSize, 50 << 20},
      {cudaDevAttrClockRate, 1'980'000},
      {cudaDevAttrMemoryClockRate, 2'619'000},
      {cudaDevAttrGlobalMemoryBusWidth, 5120},
      {cudaDevAttrUnifiedAddressing, 1},
      {cudaDevAttrCooperativeLaunch, 1},
  };
  const auto found = values.find(name);
  return found == values.end() ? 0 : found->second;
}

const char* describe(int error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInitializationError:
      return "initialization error";
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorAssert:
      return "device-side assert triggered";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    default:
      return "invalid argument";
  }
}

}  // namespace

Panel& panel() {
  static Panel& mapped = *[] {
    const char* path = getenv("STAND_IN_PANEL");
    if (!path) return new Panel{};
    const int file = open(path, O_RDWR | O_CLOEXEC);
    void* memory = mmap(nullptr, sizeof(Panel), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return memory == MAP_FAILED ? new Panel{} : static_cast<Panel*>(memory);
  }();
  return mapped;
}

int device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  return !visible || strchr(visible, ',') ? 2 : *visible ? 1 : 0;
}

bool has_context(int device) { return contexts >> device & 1; }

cudaError_t fail(cudaError_t error) { return error ? last_error = error : error; }

cudaError_t enter() {
  if (!has_context(current_device)) {
    if (const cudaError_t error = initialize()) return fail(error);
    contexts |= 1 << current_device;
  }
  return fail(lasting_error);
}

void trip_assert() {
  for (int thread = 0; thread < 32; ++thread)
    fprintf(stderr, "Kernel.cu:1: thread: [%d,0,0] Assertion `index < size` failed.\n", thread);
  lasting_error = cudaErrorAssert;
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t error) { return describe(error); }
const char* cudaGetErrorName(cudaError_t error) { return describe(error); }
cudaError_t cudaDriverGetVersion(int* version) { return *version = 13000, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) { return *count = device_count(), fail(initialize()); }

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return fail(lasting_error == cudaErrorInitializationError ? lasting_error.load() : cudaSuccess);
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice);
  current_device = device;
  return enter();
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  return *value = attribute(name), cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  *out = {};
  strcpy(out->name, "Stand-in H100");
  out->uuid.bytes[15] = 1 + device;
  out->pciBusID = device;
  out->totalGlobalMem = kMemoryBytes;
  out->major = attribute(cudaDevAttrComputeCapabilityMajor);
  out->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  out->warpSize = attribute(cudaDevAttrWarpSize);
  out->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  out->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  out->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  for (int axis = 0; axis < 3; ++axis) {
    out->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    out->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  out->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  out->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  out->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  out->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  out->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  out->totalConstMem = attribute(cudaDevAttrTotalConstantMemory);
  out->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  out->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  out->unifiedAddressing = attribute(cudaDevAttrUnifiedAddressing);
  out->cooperativeLaunch = attribute(cudaDevAttrCooperativeLaunch);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result)
    *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

CUresult cuInit(unsigned) { return CUresult(initialize()); }
CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
// NVIDIA's profiler asks for the driver's private tables, and goes without when it is refused.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = current_device, CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char** text) {
  return *text = describe(error), CUDA_SUCCESS;
}

// The driver numbers attributes as the runtime does.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) {
  return *value = name == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? device : attribute(name), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0;
  return *is_active = has_context(device), CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static const auto only = new_handle<CUcontext>();
  return *context = only, CUDA_SUCCESS;
}
