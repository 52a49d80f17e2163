// A stand-in for the server's libcuda.so.1, written against NVIDIA's header and not our table.
//
// It has two devices in host memory. It is strict: work runs only when something waits for it, new
// memory holds junk, and bounds and contexts are checked. A kernel is a host function, by name.
#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "fake.h"

#undef cuCtxCreate
#undef cuEventElapsedTime

struct CUctx_st {
  int device;
  CUresult error;
  std::deque<std::function<void()>> work;
  bool has_peer;
};
struct CUmod_st {
  CUcontext context;
  std::string image;
  CUdeviceptr factor;
};
struct CUstream_st {
  unsigned flags;
};
struct CUevent_st {
  double at;
  CUcontext context;
  int pending;
};
struct CUlinkState_st {
  std::string image;
};
struct Kernel {
  std::vector<std::pair<size_t, size_t>> layout;
  void (*run)(const char* arguments, int thread, CUmodule module);
};
struct CUfunc_st {
  const Kernel* kernel;
  CUmodule module;
  int max_shared;
};

namespace {

CUctx_st primaries[2] = {{0}, {1}};
CUcontext current;
std::map<CUdeviceptr, size_t> allocations;
std::map<CUdeviceptr, std::pair<CUcontext, size_t>> pooled;
CUdeviceptr next_address = 0x200000000000;
double clock_ms;

template <typename T>
T at(const char* arguments, int offset) {
  T value;
  std::memcpy(&value, arguments + offset, sizeof value);
  return value;
}

struct Shift {
  char tag;
  double by;
  short times;
};
const std::map<std::string, Kernel> kernels = {
    {"double_each", {{{0, 8}}, [](const char* a, int n, CUmodule) { at<float*>(a, 0)[n] *= 2; }}},
    {"add",
     {{{0, 8}, {8, 8}, {16, 4}},
      [](const char* a, int n, CUmodule) {
        if (n < at<int>(a, 16)) at<float*>(a, 0)[n] += at<float*>(a, 8)[n];
      }}},
    {"shift",
     {{{0, 1}, {8, 24}, {32, 8}},
      [](const char* a, int n, CUmodule module) {
        const auto how = at<Shift>(a, 8);
        at<float*>(a, 32)[n] +=
            (a[0] + how.tag + how.by * how.times) * *reinterpret_cast<float*>(module->factor);
      }}},
    {"greet", {{}, [](const char*, int n, CUmodule) { printf("thread %d\n", n); }}},
    {"crash",
     {{}, [](const char*, int, CUmodule) { current->error = CUDA_ERROR_ILLEGAL_ADDRESS; }}},
    {"nothing", {{}, [](const char*, int, CUmodule) {}}},
    {"nap", {{{0, 4}}, [](const char* a, int, CUmodule) { usleep(at<int>(a, 0)); }}},
    {"refused", {{}, nullptr}},
};

CUresult run(CUcontext context, const std::function<bool()>& goes_on) {
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  const CUcontext before = std::exchange(current, context);
  while (!context->work.empty() && goes_on()) {
    const auto job = std::move(context->work.front());
    context->work.pop_front();
    if (!context->error) job(), clock_ms += 0.01;
  }
  return current = before, context->error;
}

CUresult wait() {
  return run(current, [] { return true; });
}
CUresult wait_for(CUevent event) {
  return run(event->context, [=] { return event->pending; });
}

// A pool's memory is mapped only on its own device.
bool is_foreign(CUdeviceptr address) {
  auto after = pooled.upper_bound(address);
  return after != pooled.begin() && (--after, address < after->first + after->second.second) &&
         after->second.first != current;
}

bool fits(CUdeviceptr address, size_t size) {
  auto after = allocations.upper_bound(address);
  return after != allocations.begin() && (--after, address + size <= after->first + after->second);
}

template <typename T>
CUresult fill(CUdeviceptr to, size_t pitch, T value, size_t count, size_t rows, CUstream stream) {
  if (!fits(to, pitch * (rows - 1) + count * sizeof value)) return CUDA_ERROR_INVALID_VALUE;
  const auto job = [=] {
    for (size_t row = 0; row < rows; ++row)
      std::fill_n(reinterpret_cast<T*>(to + row * pitch), count, value);
  };
  return CUresult(fake_queue(job, stream));
}

std::vector<int> shown;

template <typename T, typename V>
CUresult give(T* result, V value) {
  return *result = value, CUDA_SUCCESS;
}

}  // namespace

int fake_queue(std::function<void()> job, CUstream stream) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (fake_is_capturing(stream)) return fake_capture(std::move(job), stream);
  current->work.push_back(std::move(job));
  return current->error;
}

extern "C" {
// Like the real one, it reads the mask once. A GPU's name there ends in its number.
CUresult cuInit(unsigned) {
  if (!shown.empty()) return CUDA_SUCCESS;
  const char* mask = getenv("CUDA_VISIBLE_DEVICES");
  for (const char* at = mask ? mask : "0,1"; *at; ++at)
    if (*at == '0' || *at == '1') shown.push_back(*at - '0');
  return shown.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int* version) {
  return give(version, getenv("FAKE_CUDA_VERSION") ? atoi(getenv("FAKE_CUDA_VERSION")) : 13010);
}
CUresult cuDeviceGetCount(int* count) { return give(count, shown.size()); }
CUresult cuDeviceGetName(char* name, int size, CUdevice n) {
  return snprintf(name, size, "Fake %d", shown[n]), CUDA_SUCCESS;
}
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice n) {
  return std::memset(uuid, n + 1, 16), CUDA_SUCCESS;
}
CUresult cuDeviceTotalMem(size_t* size, CUdevice) { return give(size, 1ul << 33); }

// Each has a value of its own, so that a test can tell where it lands.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  if (attribute < 1 || attribute >= CU_DEVICE_ATTRIBUTE_MAX) return CUDA_ERROR_INVALID_VALUE;
  return give(value, attribute == CU_DEVICE_ATTRIBUTE_WARP_SIZE ? 32 : 1023 + attribute);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice n) {
  return give(context, &primaries[n]);
}
CUresult cuDevicePrimaryCtxRelease(CUdevice n) { return primaries[n] = {n}, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxReset(CUdevice n) { return cuDevicePrimaryCtxRelease(n); }
CUresult cuCtxCreate_v2(CUcontext* context, unsigned, CUdevice n) {
  return give(context, current = new CUctx_st{n});
}
CUresult cuCtxDestroy(CUcontext) { return give(&current, nullptr); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&current, context); }
CUresult cuCtxSynchronize() { return wait(); }
CUresult cuDeviceCanAccessPeer(int* can, CUdevice n, CUdevice peer) { return give(can, n != peer); }
CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned) {
  if (peer == current) return CUDA_ERROR_INVALID_DEVICE;
  return std::exchange(current->has_peer, true) ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
                                                : CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  if (!current || !size) return current ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_INVALID_CONTEXT;
  if (size > 1ul << 33) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = std::exchange(next_address, next_address + (size / 4096 + 2) * 4096);
  void* bytes = mmap(reinterpret_cast<void*>(*address), size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
  std::memset(bytes, 0x5a, size);
  return give(&allocations[*address], size);
}

CUresult cuMemAllocPitch(CUdeviceptr* address, size_t* pitch, size_t width, size_t rows, unsigned) {
  return cuMemAlloc(address, (*pitch = (width + 511) / 512 * 512) * rows);
}

CUresult cuMemFree(CUdeviceptr address) {
  if (const CUresult error = wait()) return error;
  munmap(reinterpret_cast<void*>(address), allocations[address]);
  return allocations.erase(address), CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream) {
  if (const CUresult error = cuMemAlloc(address, size)) return error;
  return give(&pooled[*address], std::pair(current, size));
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  if (fake_is_capturing(stream)) return CUDA_SUCCESS;  // The graph keeps it.
  const size_t size = pooled.at(address).second;
  pooled.erase(address), allocations.erase(address);
  return CUresult(fake_queue([=] { munmap(reinterpret_cast<void*>(address), size); }, stream));
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice n) {
  return give(pool, CUmemoryPool(&primaries[n]));
}

CUresult cuMemPoolGetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void* value) {
  size_t used = 0;
  for (const auto& [address, block] : pooled) used += block.second;
  return attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT ? give(static_cast<size_t*>(value), used)
                                                       : give(static_cast<int*>(value), 1);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t size,
                           CUstream stream) {
  return CUresult(fake_queue([=] { std::memcpy((void*)to, (void*)from, size); }, stream));
}

// As in CUDA, a copy from memory that is not pinned has taken its bytes when it returns.
CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* given, CUstream stream) {
  const CUDA_MEMCPY2D c = *given;
  const bool is_upload = c.srcMemoryType == CU_MEMORYTYPE_HOST,
             is_download = c.dstMemoryType == CU_MEMORYTYPE_HOST;
  if ((is_upload || is_download) && fake_is_capturing(stream)) return CUresult(fake_spoil(stream));
  if (!is_upload && !is_download && (is_foreign(c.srcDevice) || is_foreign(c.dstDevice)))
    return CUDA_ERROR_INVALID_VALUE;
  if (!is_upload && !fits(c.srcDevice, c.srcPitch * (c.Height - 1) + c.WidthInBytes))
    return CUDA_ERROR_INVALID_VALUE;
  if (!is_download && !fits(c.dstDevice, c.dstPitch * (c.Height - 1) + c.WidthInBytes))
    return CUDA_ERROR_INVALID_VALUE;
  const char* from =
      is_upload ? static_cast<const char*>(c.srcHost) : reinterpret_cast<char*>(c.srcDevice);
  char* to = is_download ? static_cast<char*>(c.dstHost) : reinterpret_cast<char*>(c.dstDevice);
  const auto copy = [=] {
    for (size_t row = 0; row < c.Height; ++row)
      std::memcpy(to + row * c.dstPitch, from + row * c.srcPitch, c.WidthInBytes);
  };
  const auto status = CUresult(fake_queue(copy, stream));
  return is_upload ? wait() : status;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  const CUDA_MEMCPY2D c{
      0, 0, CU_MEMORYTYPE_HOST, from, 0, 0, 0, 0, 0, CU_MEMORYTYPE_DEVICE, 0, to, 0, 0, size, 1};
  return cuMemcpy2DAsync(&c, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  const CUDA_MEMCPY2D c{
      0, 0, CU_MEMORYTYPE_DEVICE, 0, from, 0, 0, 0, 0, CU_MEMORYTYPE_HOST, to, 0, 0, 0, size, 1};
  return cuMemcpy2DAsync(&c, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  const CUDA_MEMCPY2D c{
      0, 0, CU_MEMORYTYPE_DEVICE, 0, from, 0, 0, 0, 0, CU_MEMORYTYPE_DEVICE, 0, to, 0, 0, size, 1};
  return cuMemcpy2DAsync(&c, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return fill(to, 0, value, count, 1, stream);
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return fill(to, 0, value, count, 1, stream);
}

CUresult cuMemsetD2D8Async(CUdeviceptr to, size_t pitch, unsigned char value, size_t width,
                           size_t rows, CUstream stream) {
  return fill(to, pitch, value, width, rows, stream);
}
CUresult cuMemsetD2D32Async(CUdeviceptr to, size_t pitch, unsigned value, size_t width, size_t rows,
                            CUstream stream) {
  return fill(to, pitch, value, width, rows, stream);
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count,
                            CUjit_option* options, void** values) {
  const char* bytes = static_cast<const char*>(image);
  const bool is_fatbin = at<unsigned>(bytes, 0) == 0xba55ed50, is_cubin = bytes[0] == 0x7f;
  // A cubin ends with its program headers, of which the last must have arrived.
  const size_t cubin_size = is_cubin ? at<size_t>(bytes, 32) + 56 * at<short>(bytes, 56) : 0;
  const std::string whole(bytes, is_fatbin  ? 16 + at<size_t>(bytes, 8)
                                 : is_cubin ? cubin_size
                                            : std::strlen(bytes));
  if (is_cubin ? at<size_t>(bytes, cubin_size - 8) != 8
               : !is_fatbin && whole.find(".version") == whole.npos) {
    for (unsigned n = 0; n < count; ++n)
      if (options[n] == CU_JIT_ERROR_LOG_BUFFER)
        std::strcpy(static_cast<char*>(values[n]), "error: Missing .version");
    return CUDA_ERROR_INVALID_PTX;
  }
  *module = new CUmod_st{current, whole};
  return cuMemAlloc(&(*module)->factor, 4);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return cuModuleLoadDataEx(module, image, 0, nullptr, nullptr);
}
CUresult cuModuleUnload(CUmodule) { return wait(); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (!kernels.count(name) || module->image.find(name) == std::string::npos)
    return CUDA_ERROR_NOT_FOUND;
  return give(function, new CUfunc_st{&kernels.at(name), module, 48 << 10});
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule module, const char* name) {
  return std::strcmp(name, "factor") ? CUDA_ERROR_NOT_FOUND
                                     : (*size = 4, give(address, module->factor));
}

CUresult cuLinkCreate(unsigned, CUjit_option*, void**, CUlinkState* link) {
  return give(link, new CUlinkState_st);
}

CUresult cuLinkAddData(CUlinkState link, CUjitInputType, void* data, size_t size, const char*,
                       unsigned, CUjit_option*, void**) {
  return link->image.append(static_cast<char*>(data), size), CUDA_SUCCESS;
}

CUresult cuLinkComplete(CUlinkState link, void** image, size_t* size) {
  return *size = link->image.size(), give(image, link->image.data());
}
CUresult cuLinkDestroy(CUlinkState) { return CUDA_SUCCESS; }

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
    return give(value, function->max_shared);
  return give(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : attribute);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute, int value) {
  return give(&function->max_shared, value);
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* size) {
  if (index >= function->kernel->layout.size()) return CUDA_ERROR_INVALID_VALUE;
  return std::tie(*offset, *size) = function->kernel->layout[index], CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction, int threads,
                                                              size_t, unsigned) {
  return give(blocks, 2048 / threads);
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned, unsigned, unsigned bx, unsigned,
                        unsigned, unsigned, CUstream stream, void** arguments, void** extra) {
  if (function->module->context != current) return CUDA_ERROR_INVALID_HANDLE;
  if (!function->kernel->run) return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
  std::string block =
      extra ? std::string(static_cast<char*>(extra[1]), *static_cast<size_t*>(extra[3])) : "";
  for (const auto& [offset, size] : function->kernel->layout)
    if (arguments) block.resize(offset), block.append(static_cast<char*>(*arguments++), size);
  return CUresult(fake_queue(
      [=] {
        for (unsigned n = 0; n < gx * bx; ++n)
          function->kernel->run(block.data(), n, function->module);
      },
      stream));
}

// It takes cooperative launches of up to 1,000 blocks, and clusters that divide the grid.
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments,
                          void** extra) {
  for (const CUlaunchAttribute* each = c->attrs; each < c->attrs + c->numAttrs; ++each) {
    if (each->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE && each->value.cooperative &&
        c->gridDimX > 1000)
      return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
    if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION && c->gridDimX % each->value.clusterDim.x)
      return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  }
  return cuLaunchKernel(function, c->gridDimX, 1, 1, c->blockDimX, 1, 1, 0, c->hStream, arguments,
                        extra);
}

// Its map lists what it was given.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (uintptr_t(map) % 64) return CUDA_ERROR_INVALID_VALUE;
  *map = {{type, rank, uintptr_t(address), sizes[0], sizes[1], strides[0], box[0], box[1], steps[0],
           steps[1], interleave, swizzle, promotion, fill}};
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return give(stream, new CUstream_st{flags});
}
CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamGetFlags(CUstream stream, unsigned* flags) { return give(flags, stream->flags); }
CUresult cuStreamSynchronize(CUstream stream) {
  return fake_is_capturing(stream) ? CUresult(fake_spoil(stream)) : wait();
}
CUresult cuStreamQuery(CUstream) {
  return current->work.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  if (fake_join(stream, event) || event->context == current) return CUDA_SUCCESS;
  return CUresult(fake_queue([=] { wait_for(event); }, stream));
}
CUresult cuEventCreate(CUevent* event, unsigned) {
  return give(event, new CUevent_st{-1, current});
}
CUresult cuEventDestroy(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  if (fake_capture_event(event, stream)) return CUDA_SUCCESS;
  ++event->pending;
  return CUresult(fake_queue([=] { event->at = clock_ms, --event->pending; }, stream));
}
CUresult cuEventSynchronize(CUevent event) { return wait_for(event); }
// The work is done just after the answer.
CUresult cuEventQuery(CUevent event) {
  if (event->context->error) return event->context->error;
  return event->pending ? (wait_for(event), CUDA_ERROR_NOT_READY) : CUDA_SUCCESS;
}
CUresult cuEventElapsedTime(float* ms, CUevent start, CUevent end) {
  return end->at < 0 ? CUDA_ERROR_NOT_READY : give(ms, end->at - start->at);
}
}
