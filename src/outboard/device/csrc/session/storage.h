// Storages that hold no bytes. Each names a slot in its session, and frees it when it dies.
#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/devices.h"
#include "session/session.h"

namespace outboard {

struct Value;

struct Remote {
  Session& session;
  Slot slot;
  size_t size_bytes;
  c10::DeviceIndex device;
  std::atomic<State> state{State::kNone};
  // These three, and `value`, are for aten/values.h.
  std::atomic<uint64_t> writes{0};       // Counted once each has been queued.
  std::atomic<bool> is_volatile{false};  // A CUDA graph or a custom kernel may write it unseen.
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> source;  // Set only as it is made.
  // The rest is guarded by process_mutex().
  std::weak_ptr<const Value> value;
  uint32_t owners = 1;  // Its storage, and each CUDA graph that uses it.
  uint32_t resizes = 0;
  Capture* capture = nullptr;  // The open capture that made this storage, in a scratch slot.
  std::unique_ptr<Contents> contents;
};

inline std::atomic<uint64_t> all_resizes{0};

// Gives up one share of a Remote. Any thread may call this, with or without the GIL.
void release_remote(void* remote);

// Null unless the tensor is dense and on the device.
Remote* remote_of(const at::Tensor& tensor);

struct Place {
  Remote& remote;
  uint64_t offset_bytes;
};

// Where a tensor's first element is. This also follows a tensor that was made from an address
// inside another's storage, as pickle and slices of storages do.
Place place_of(const c10::TensorImpl& tensor);
inline Place place_of(const at::Tensor& tensor) { return place_of(*tensor.unsafeGetTensorImpl()); }

c10::Device device_at(const void* data);

// Makes a tensor for an operation's output. The operation fills its slot, so nothing is sent.
at::Tensor make_output(Session& session, c10::DeviceIndex device, const Layout& layout,
                       Capture* capture);

// Keeps the bytes that still fit.
void resize_storage(const c10::Storage& storage, size_t size_bytes);

// It allocates on the current device.
c10::Allocator* device_allocator();
void register_allocator();

}  // namespace outboard
