// Operations that only make or change a layout. They run here, and at most allocate on the server.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>

#include "aten/dispatch.h"
#include "aten/structured.h"
#include "session/model_state.h"

namespace outboard {
namespace {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

// Makes the device that the options name the current one, which is where the allocator allocates.
c10::DeviceGuard select(std::optional<at::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return c10::DeviceGuard(translate(device.value_or(kDeviceType)));
}

bool fills_new_memory() {
  const at::Context& context = at::globalContext();
  return context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory() &&
         !DryRun::is_active();
}

at::Tensor filled_if_deterministic(at::Tensor tensor) {
  if (fills_new_memory()) at::native::fill_empty_deterministic_(tensor);
  return tensor;
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> device,
                 std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  const auto selected = select(device, pin_memory);
  return filled_if_deterministic(at::detail::empty_generic(sizes, device_allocator(), kDeviceKeys,
                                                           c10::dtype_or_default(dtype), format));
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool> pin_memory) {
  const auto selected = select(device, pin_memory);
  return filled_if_deterministic(at::detail::empty_strided_generic(
      sizes, strides, device_allocator(), kDeviceKeys, c10::dtype_or_default(dtype)));
}

// Grows the storage first, so that a refusal leaves the tensor as it was.
void make_room(const c10::Storage& storage, c10::IntArrayRef sizes, c10::IntArrayRef strides,
               size_t item_bytes, int64_t offset) {
  const auto is_negative = [](int64_t value) { return value < 0; };
  TORCH_CHECK(std::none_of(sizes.begin(), sizes.end(), is_negative),
              "Trying to create tensor with negative dimension: ", sizes);
  TORCH_CHECK(std::none_of(strides.begin(), strides.end(), is_negative),
              "Negative strides are not supported: ", strides);
  if (c10::multiply_integers(sizes) == 0) return;
  const size_t needed_bytes =
      strides.empty() ? at::detail::computeStorageNbytesContiguous(sizes, item_bytes, offset)
                      : at::detail::computeStorageNbytes(sizes, strides, item_bytes, offset);
  if (needed_bytes > storage.nbytes()) resize_storage(storage, needed_bytes);
}

const at::Tensor& resize_(const at::Tensor& self, c10::IntArrayRef sizes,
                          std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format ", *format);
  c10::TensorImpl* impl = self.unsafeGetTensorImpl();
  const int64_t old_items = self.storage().nbytes() / self.itemsize();
  if (self.sizes() != sizes || format) {
    make_room(self.storage(), sizes, {}, self.itemsize(), self.storage_offset());
    impl->set_sizes_contiguous(sizes);
  }
  if (format) impl->empty_tensor_restride(*format);
  const int64_t added_items = self.storage().nbytes() / self.itemsize() - old_items;
  if (added_items > 0 && fills_new_memory())
    filled_if_deterministic(self.as_strided({added_items}, {1}, old_items));
  return self;
}

at::Tensor& set_storage(at::Tensor& self, at::Storage storage, int64_t offset,
                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == self.device(),
              "Attempted to set the storage of a tensor on device \"", self.device(),
              "\" to a storage on different device \"", storage.device(),
              "\". The devices must match.");
  TORCH_CHECK(offset >= 0, "Tensor: invalid storage offset ", offset);
  TORCH_CHECK(strides.empty() || strides.size() == sizes.size(), "unequal size length (",
              sizes.size(), ") and stride length (", strides.size(), ")");
  make_room(storage, sizes, strides, self.itemsize(), offset);
  c10::TensorImpl* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  strides.empty() ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  return self;
}

at::Tensor& set_whole_storage(at::Tensor& self, at::Storage storage) {
  return at::native::set_(self, std::move(storage));
}

at::Tensor& set_empty(at::Tensor& self) {
  const c10::DeviceGuard selected(self.device());
  return set_storage(self, at::Storage(at::Storage::use_byte_size_t(), 0, device_allocator(), true),
                     0, {0}, {});
}

// PyTorch's own answer leaves out our device. Module.to() would then replace each parameter,
// which silently unties shared weights and strands an optimizer made before the move.
// This is also the one call that `weight.data = new` makes.
bool can_swap_data(const at::Tensor& self, const at::Tensor& from) {
  replace_state(from, self);
  note_new_data(self, from);
  const auto is_plain = [](const at::Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::CPU) ||
           tensor.key_set().has(c10::DispatchKey::PrivateUse1);
  };
  const bool are_alike = self.layout() == from.layout() && self.layout() == at::kSparse;
  return (is_plain(self) && is_plain(from)) || are_alike ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

void register_layout_operations() {
  auto* above = new torch::Library(torch::Library::IMPL, "aten",
                                   c10::DispatchKey::AutogradPrivateUse1, __FILE__, __LINE__);
  above->impl("_has_compatible_shallow_copy_type", TORCH_FN(can_swap_data));
  torch::Library& library = kernels();
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_swap_data));
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("resize_", TORCH_FN(resize_));
  library.impl("set_", TORCH_FN(set_empty));
  library.impl("set_.source_Storage", TORCH_FN(set_whole_storage));
  library.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  // PyTorch's own kernels for these never touch the data.
  library.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  library.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  library.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  library.impl("view", TORCH_FN(at::native::view));
  library.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  library.impl("unfold", TORCH_FN(at::native::unfold));
  library.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  library.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
}

}  // namespace outboard
