// What PyTorch asks of an accelerator outside its operations.
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "runtime/generator.h"
#include "runtime/pinned.h"
#include "session/storage.h"

namespace outboard {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override {
    const Session* session = Session::if_open();
    return session && index < session->device_count();
  }
  c10::DeviceIndex deviceCount() const override { return kMaxDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_index; }
  at::Device getDeviceFromPtr(void* data) const override { return device_at(data); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    check_device_index(index);
    return default_generator(or_current(index));
  }

  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    check_device_index(index);
    return new_generator(or_current(index));
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size_bytes) const override {
    resize_storage(storage, size_bytes);
  }
};

}  // namespace

void register_hooks() { at::RegisterPrivateUse1HooksInterface(new Hooks); }

}  // namespace outboard
