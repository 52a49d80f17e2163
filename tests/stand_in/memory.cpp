// Memory and copies. A device's addresses fault when the host touches them, as real ones do. Their
// bytes lie in a second mapping, which only copies reach.
#include <cuda.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "state.h"

namespace stand_in {
namespace {

constexpr size_t kPageBytes = 2 << 20;
constexpr size_t kSpanBytes = 2 * kMemoryBytes;

using Blocks = std::map<char*, size_t>;  // Sizes, by address.
auto* const device_blocks = new Blocks[2];
auto& pinned_blocks = *new Blocks;

char* reserve(int protection, uintptr_t hint = 0) {
  constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  const auto start =
      uintptr_t(mmap((void*)hint, kSpanBytes + kPageBytes, protection, flags, -1, 0));
  return reinterpret_cast<char*>((start + kPageBytes - 1) & -kPageBytes);
}

char* first_address() {
  // Records are compared, so there the addresses are the same in every run.
  static char* const first = reserve(PROT_NONE, is_recording() ? uintptr_t{1} << 45 : 0);
  return first;
}

char* bytes_at(const void* address) {
  static char* const first = reserve(PROT_READ | PROT_WRITE);
  char* given = static_cast<char*>(const_cast<void*>(address));
  return device_at(address) < 0 ? given : first + (given - first_address());
}

bool is_pinned(const void* address) {
  const Lock lock(mutex);
  char* given = static_cast<char*>(const_cast<void*>(address));
  auto after = pinned_blocks.upper_bound(given);
  return after != pinned_blocks.begin() && (--after, given < after->first + after->second);
}

void copy(void* target, const void* source, size_t size) {
  if (panel().reads_zeros && device_at(source) >= 0 && device_at(target) < 0) {
    memset(target, 0, size);
  } else {
    memmove(bytes_at(target), bytes_at(source), size);
  }
}

}  // namespace

int device_at(const void* address) {
  const size_t distance = static_cast<const char*>(address) - first_address();
  return distance < kSpanBytes ? distance / kMemoryBytes : -1;
}

}  // namespace stand_in

using namespace stand_in;

// Takes the first gap that is large enough.
cudaError_t cudaMalloc(void** address, size_t size) {
  if (const cudaError_t error = enter_outside_capture()) return error;
  const Lock lock(mutex);
  if (size > kMemoryBytes) return fail(cudaErrorMemoryAllocation);
  size = (size / kPageBytes + (size % kPageBytes != 0 || size == 0)) * kPageBytes;
  char* const first = first_address() + current_device * kMemoryBytes;
  char* gap = first;
  for (const auto& [start, length] : device_blocks[current_device]) {
    if (gap + size <= start) break;
    gap = start + length;
  }
  if (gap + size > first + kMemoryBytes) return fail(cudaErrorMemoryAllocation);
  device_blocks[current_device][gap] = size;
  return *address = gap, cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  if (const cudaError_t error = enter_outside_capture(); error || !address) return error;
  const Lock lock(mutex);
  const auto block = device_blocks[device_at(address)].extract(static_cast<char*>(address));
  if (!block) return fail(cudaErrorInvalidValue);
  madvise(bytes_at(address), block.mapped(), MADV_DONTNEED);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  const Lock lock(mutex);
  *free_bytes = *total_bytes = kMemoryBytes;
  for (const auto& [start, length] : device_blocks[current_device]) *free_bytes -= length;
  return enter();
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  if (const cudaError_t error = enter_outside_capture()) return error;
  if (posix_memalign(address, 4096, size)) return fail(cudaErrorMemoryAllocation);
  ++panel().pinned_allocations;
  const Lock lock(mutex);
  pinned_blocks[static_cast<char*>(*address)] = size;
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** address, size_t size) { return cudaHostAlloc(address, size, 0); }

cudaError_t cudaFreeHost(void* address) {
  const Lock lock(mutex);
  if (pinned_blocks.erase(static_cast<char*>(address))) free(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* address) {
  *out = {};
  out->device = device_at(address);
  if (out->device >= 0) out->type = cudaMemoryTypeDevice;
  if (is_pinned(address)) out->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

// Triton asks this of each argument, for its address on the device.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute name, CUdeviceptr address) {
  if (name != CU_POINTER_ATTRIBUTE_DEVICE_POINTER || device_at((void*)address) < 0)
    return CUDA_ERROR_INVALID_VALUE;
  return *static_cast<CUdeviceptr*>(value) = address, CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  return enqueue(stream, [=] { copy(target, source, size); });
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy2DAsync(void* target, size_t target_pitch, const void* source,
                              size_t source_pitch, size_t width, size_t height, cudaMemcpyKind,
                              cudaStream_t stream) {
  return enqueue(stream, [=] {
    for (size_t row = 0; row < height; ++row) {
      copy(static_cast<char*>(target) + row * target_pitch,
           static_cast<const char*>(source) + row * source_pitch, width);
    }
  });
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(target, source, size, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  return enqueue(stream, [=] { memset(bytes_at(target), value, size); });
}

cudaError_t cudaMemset(void* target, int value, size_t size) {
  return cudaMemsetAsync(target, value, size, nullptr);
}
