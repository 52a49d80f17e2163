// Which of the server's devices a thread is using, and how "cuda" comes to mean one of them.
#pragma once

#include <ATen/core/stack.h>
#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <array>

#include "link/protocol.h"

namespace outboard {

constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

inline thread_local c10::DeviceIndex current_index = 0;
inline c10::DeviceIndex or_current(c10::DeviceIndex index) {
  return index < 0 ? current_index : index;
}

// All of a device's streams are one on the server. They matter only to a capture.
inline thread_local std::array<c10::StreamId, kMaxDevices> current_streams{};
inline c10::Stream current_stream(c10::DeviceIndex index) {
  return c10::Stream(c10::Stream::UNSAFE, {kDeviceType, index}, current_streams.at(index));
}

// Never connects. With no session, it only refuses an index that no server could offer.
void check_device_index(c10::DeviceIndex index);

// Serves this type of device with our guard. For CUDA, that replaces PyTorch's own.
void register_guard(c10::DeviceType type);

// Under the cuda alias, gives rgpu:N for cuda:N. Gives any other device as it is.
c10::Device translate(c10::Device device);
// Returns whether any of the arguments was translated.
bool translate_arguments(torch::jit::Stack& stack, size_t count);

}  // namespace outboard
