// The runtime, made of the driver's calls. Its device is that of the thread's current context.
#include <utility>

#include "core.h"

namespace outboard {
namespace {

// The attributes in cudaDeviceProp, in order, after its memory. A negative one is a size_t.
constexpr int kProperties[] = {
    -8,  12,  10,  -11, 1,   2,   3,   4,   5,   6,   7,   -9,  75,  76,  -14,  -51, 16,  18,  19,
    21,  77,  22,  23,  73,  74,  70,  71,  72,  45,  46,  24,  25,  26,  47,   48,  49,  52,  42,
    43,  27,  28,  29,  53,  54,  55,  56,  57,  58,  59,  60,  61,  62,  63,   64,  65,  66,  67,
    68,  -30, 31,  32,  33,  34,  50,  35,  40,  41,  37,  38,  108, 39,  78,   79,  80,  -81, 82,
    83,  84,  85,  86,  88,  89,  90,  91,  95,  -97, 100, 101, 106, 109, -111, 99,  112, 113, 114,
    115, 116, 117, 118, 119, 121, 125, 120, 129, 130, 131, 133, 134, 139, 140,  143};
constexpr size_t kPropertiesBytes = 1008, kUuidAt = 256, kMemoryAt = 288;

struct Configuration {
  dim3 grid, block;
  size_t shared;
  Id stream;
};

std::vector<Configuration>& configurations() {
  thread_local auto& own = *new std::vector<Configuration>;
  return own;
}

int prepare_kernel(Id& function) {
  TRY(ob_prepare_runtime(true));
  const int status = resolve_function(function);
  return status == kInvalidHandle ? kInvalidFunction : status;
}

int as_the_runtimes(int launch_status) {
  return launch_status == kInvalidValue ? kInvalidConfiguration : launch_status;
}

}  // namespace

int start_runtime() {
  TRY(ob_cuInit(0));
  if (state.version >= kCudaVersion) return 0;
  say_once(
      "The server's NVIDIA driver is too old for CUDA 13's runtime and cuBLAS, which need 580 or "
      "later. Ask its administrator to update it.");
  return kInsufficientDriver;
}

int retain_for_runtime(int number) {
  TRY(start_runtime());
  TRY(check_device(number));
  Device& device = state.devices[number];
  if (Id context; !device.is_the_runtimes || !find(device.primary, Type::kContext)) {
    TRY(ob_cuDevicePrimaryCtxRetain(&context, number));
    device.retained -= std::exchange(device.is_the_runtimes, true);
  }
  return 0;
}

}  // namespace outboard

int ob_prepare_runtime(int needs_context) {
  TRY(start_runtime());
  if (!needs_context || find(current_context(), Type::kContext)) return 0;
  int device;
  TRY(ob_cudaGetDevice(&device));
  return ob_cudaSetDevice(device);
}

void ob_note_error(int error) {
  if (error && error != kNotReady) this_thread().last_error = error;
}

int ob_cudaPeekAtLastError() {
  return this_thread().last_error ? this_thread().last_error : state.poison;
}

int ob_cudaGetLastError() {
  const int error = ob_cudaPeekAtLastError();
  this_thread().last_error = 0;
  return error;
}

Id ob___cudaRegisterFatBinary(Ptr wrapper) { return add_library(wrapper); }
void ob___cudaRegisterFatBinaryEnd(Id) {}  // Nothing is sent before its first use.
// This is at exit, nearly always. To unload its modules would get the blame for any unseen error.
void ob___cudaUnregisterFatBinary(Id library) { forget_library(library); }

void ob___cudaRegisterFunction(Id library, Ptr stub, Ptr, const char* name, int, Ptr, Ptr, Ptr, Ptr,
                               Ptr) {
  add_stub(stub, library, name);
}

uint8_t ob___cudaInitModule(Id library) {
  Id module;
  return !ob_prepare_runtime(true) && !ob_cuLibraryGetModule(&module, library);
}

int ob___cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, Id stream) {
  configurations().push_back({grid, block, shared, stream});
  return 0;
}

int ob___cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, Ptr stream) {
  if (configurations().empty()) return kInvalidConfiguration;
  const Configuration last = configurations().back();
  configurations().pop_back();
  *grid = last.grid, *block = last.block, *shared = last.shared;
  return give(static_cast<Id*>(stream), last.stream);
}

int ob___cudaGetKernel(Id* kernel, Ptr stub) {
  return (*kernel = kernel_of_stub(stub)) ? 0 : kInvalidFunction;
}

int ob___cudaLaunchKernel(Id kernel, dim3 grid, dim3 block, Ptr* arguments, size_t shared,
                          Id stream) {
  return ob_cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

int ob_cudaLaunchKernel(Id function, dim3 grid, dim3 block, Ptr* arguments, size_t shared,
                        Id stream) {
  TRY(prepare_kernel(function));
  if (shared > UINT32_MAX) return kInvalidValue;
  return as_the_runtimes(ob_cuLaunchKernel(function, grid.x, grid.y, grid.z, block.x, block.y,
                                           block.z, shared, stream, arguments, nullptr));
}

int ob_cudaLaunchCooperativeKernel(Id function, dim3 grid, dim3 block, Ptr* arguments,
                                   size_t shared, Id stream) {
  TRY(prepare_kernel(function));
  if (shared > UINT32_MAX) return kInvalidValue;
  return as_the_runtimes(ob_cuLaunchCooperativeKernel(function, grid.x, grid.y, grid.z, block.x,
                                                      block.y, block.z, shared, stream, arguments));
}

// The two configurations differ only in the width of the shared size, which padding covers.
int ob_cudaLaunchKernelExC(const void* config, Id function, Ptr* arguments) {
  TRY(prepare_kernel(function));
  return as_the_runtimes(ob_cuLaunchKernelEx(config, function, arguments, nullptr));
}

int ob_cudaFuncGetAttributes(void* attributes, Id function) {
  struct {
    size_t sizes[3];
    int numbers[29];
  } found{};
  TRY(prepare_kernel(function));
  int size, *next = found.numbers;
  for (const int n : {1, 2, 3}) {
    TRY(ob_cuFuncGetAttribute(&size, n, function));
    found.sizes[n - 1] = size;
  }
  for (const int n : {0, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 15, 14})
    TRY(ob_cuFuncGetAttribute(next++, n, function));
  std::memcpy(attributes, &found, sizeof found);
  return 0;
}

int ob_cudaKernelSetAttributeForDevice(Id kernel, int attribute, int value, int device) {
  TRY(retain_for_runtime(device));
  return ob_cuKernelSetAttribute(attribute, value, kernel, device);
}

int ob_cudaDriverGetVersion(int* version) { return ob_cuDriverGetVersion(version); }
int ob_cudaRuntimeGetVersion(int* version) { return give(version, kCudaVersion); }

int ob_cudaGetDriverEntryPointByVersion(const char* name, Ptr* function, unsigned version,
                                        size_t flags, int* found) {
  return ob_cuGetProcAddress_v2(name, function, version,
                                flags ? flags : this_thread().default_stream, found);
}

int ob_cudaGetDriverEntryPoint(const char* name, Ptr* function, size_t flags, int* found) {
  return ob_cudaGetDriverEntryPointByVersion(name, function, kCudaVersion, flags, found);
}

int ob_cudaGetDevice(int* device) {
  TRY(start_runtime());
  *device = 0;
  for (size_t n = 0; n < state.devices.size(); ++n)  // After a reset it is current, and not alive.
    if (current_context() && state.devices[n].primary == current_context()) *device = n;
  ob_cuCtxGetDevice(device);
  return 0;
}

int ob_cudaSetDevice(int number) {
  TRY(retain_for_runtime(number));
  return ob_cuCtxSetCurrent(state.devices[number].primary);
}

int ob_cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  TRY(ob_prepare_runtime(true));
  TRY(retain_for_runtime(peer));
  return ob_cuCtxEnablePeerAccess(state.devices[peer].primary, flags);
}

int ob_cudaDeviceDisablePeerAccess(int peer) {
  TRY(ob_prepare_runtime(true));
  TRY(retain_for_runtime(peer));
  return ob_cuCtxDisablePeerAccess(state.devices[peer].primary);
}

int ob_cudaGetDeviceFlags(unsigned* flags) {
  int device;
  TRY(ob_cudaGetDevice(&device));
  return send_cuDevicePrimaryCtxGetState(device, flags, nullptr);
}

int ob_cudaSetDeviceFlags(unsigned flags) {
  constexpr unsigned kMapHost =
      8;  // The driver refuses it, and mapping is refused where it is asked for.
  int device;
  TRY(ob_cudaGetDevice(&device));
  return ob_cuDevicePrimaryCtxSetFlags_v2(device, flags & ~kMapHost);
}

int ob_cudaDeviceReset() {
  int device;
  TRY(ob_cudaGetDevice(&device));
  this_thread().last_error = 0;
  return ob_cuDevicePrimaryCtxReset_v2(device);
}

int ob_cudaGetDeviceProperties(void* properties, int device) {
  TRY(start_runtime());
  TRY(ob_cuDeviceGet(nullptr, device));
  char* const bytes = static_cast<char*>(std::memset(properties, 0, kPropertiesBytes));
  TRY(send_cuDeviceGetName(bytes, kUuidAt, device));
  TRY(send_cuDeviceGetUuid_v2(bytes + kUuidAt, device));
  TRY(send_cuDeviceTotalMem_v2(reinterpret_cast<size_t*>(bytes + kMemoryAt), device));
  size_t at = kMemoryAt + 8;
  for (const int property : kProperties) {
    const size_t size = property < 0 ? 8 : 4;
    at = (at + size - 1) / size * size;
    ob_cuDeviceGetAttribute(reinterpret_cast<int*>(bytes + at), std::abs(property), device);
    at += size;
  }
  return 0;
}

int ob_cudaStreamCreate(Id* stream) {
  TRY(ob_prepare_runtime(true));
  return ob_cuStreamCreate(stream, 0);
}

int ob_cudaEventCreate(Id* event) {
  TRY(ob_prepare_runtime(true));
  return ob_cuEventCreate(event, 0);
}
