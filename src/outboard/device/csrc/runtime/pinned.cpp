#include "runtime/pinned.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_pin_memory_native.h>
#include <ATen/ops/empty_native.h>
#include <ATen/ops/empty_strided_native.h>
#include <ATen/ops/is_pinned_native.h>
#include <c10/core/impl/alloc_cpu.h>

#include <unordered_map>

#include "aten/dispatch.h"

namespace outboard {
namespace {

// Guarded by process_mutex().
auto& pinned_blocks = *new std::unordered_map<const void*, std::shared_ptr<char[]>>;

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size_bytes) override {
    void* data = c10::alloc_cpu(size_bytes);
    const std::lock_guard lock(process_mutex());
    if (data) pinned_blocks[data].reset(static_cast<char*>(data), c10::free_cpu);
    return {data, data, release, c10::Device(c10::kCPU)};
  }

  static void release(void* data) {
    std::unique_lock lock(process_mutex());
    const auto block = pinned_blocks.extract(data);
    lock.unlock();
  }

  void copy_data(void* target, const void* source, size_t count) const override {
    default_copy_data(target, source, count);
  }
};

constexpr c10::DispatchKeySet kHostKeys(c10::DispatchKey::CPU);

// By way of PyTorch, which calls nothing pinned until it has been asked for the allocator.
c10::Allocator* announced_allocator() {
  return at::globalContext().getPinnedMemoryAllocator(kDeviceType);
}

at::Tensor host_empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                      std::optional<at::Layout> layout, std::optional<at::Device> device,
                      std::optional<bool> pin, std::optional<at::MemoryFormat> format) {
  if (pin != true) return at::native::empty_cpu(sizes, dtype, layout, device, pin, format);
  return at::detail::empty_generic(sizes, announced_allocator(), kHostKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor host_empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                              std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                              std::optional<at::Device> device, std::optional<bool> pin) {
  if (pin != true) return at::native::empty_strided_cpu(sizes, strides, dtype, layout, device, pin);
  return at::detail::empty_strided_generic(sizes, strides, announced_allocator(), kHostKeys,
                                           c10::dtype_or_default(dtype));
}

// A storage's own methods name CUDA, unless they are told otherwise.
std::optional<at::Device> ours_for_cuda(std::optional<at::Device> device) {
  return device && device->is_cuda() ? at::Device(kDeviceType) : device;
}

at::Tensor host_pin_memory(const at::Tensor& self, std::optional<at::Device> device) {
  return at::native::_pin_memory(self, ours_for_cuda(device));
}

bool host_is_pinned(const at::Tensor& self, std::optional<at::Device> device) {
  return at::native::is_pinned(self, ours_for_cuda(device));
}

}  // namespace

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

std::shared_ptr<char[]> pinned_block(const void* data) {
  const std::lock_guard lock(process_mutex());
  const auto found = pinned_blocks.find(data);
  return found == pinned_blocks.end() ? nullptr : found->second;
}

// PyTorch's own factories prefer this machine's GPU, if it has one. That would open a context on
// it, and fail in a forked child.
void register_pinned_factories() {
  const QuietOverriding quietly;
  auto& host =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  host.impl("empty.memory_format", TORCH_FN(host_empty));
  host.impl("empty_strided", TORCH_FN(host_empty_strided));
  host.impl("_pin_memory", TORCH_FN(host_pin_memory));
  host.impl("is_pinned", TORCH_FN(host_is_pinned));
}

}  // namespace outboard
