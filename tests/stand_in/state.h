// What the parts of the stand-in share. __init__.py says what it is for.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace stand_in {

constexpr size_t kMemoryBytes = size_t{16} << 30;  // Of each device.

// Mapped from the file that STAND_IN_PANEL names, so that a test can read and set it.
struct Panel {
  std::atomic<uint64_t> launches, synchronizations, graph_launches, pinned_allocations;
  std::atomic<uint64_t> must_assert;  // The next kernel trips a device-side assert.
  std::atomic<uint64_t> reads_zeros;  // A copy to the host gives zeros, and not stale bytes.
};
Panel& panel();

inline std::recursive_mutex mutex;  // Guards every table.
using Lock = std::lock_guard<std::recursive_mutex>;

inline thread_local int current_device = 0;
int device_count();
bool has_context(int device);

// Opens the current device's context. It fails in a forked child, and for good after an assert.
cudaError_t enter();
// Keeps the error for cudaGetLastError.
cudaError_t fail(cudaError_t error);
void trip_assert();

// Does the work now, or adds it to the graph that the stream is capturing.
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);
// For a call that CUDA forbids during a capture: it then fails, and spoils the capture.
cudaError_t enter_outside_capture();

// Returns the device that an address belongs to, or -1.
int device_at(const void* address);

using Layout = std::vector<std::pair<size_t, size_t>>;  // Each argument's offset and size.
using Layouts = std::map<std::string, Layout>;          // By the kernel's name.
Layouts layouts_in(const void* image);

bool is_recording();
void record(const std::string& name, const std::vector<std::string_view>& arguments);
template <typename T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <typename Handle>
Handle new_handle() {
  static std::atomic<uintptr_t> last{0x1000};
  return reinterpret_cast<Handle>(last += 16);
}

}  // namespace stand_in
