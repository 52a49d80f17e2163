// The stream-ordered allocator. Only the server knows a new address, so a freed block is held back
// for the next request of its size on its stream, which then need not wait.
#include <algorithm>
#include <deque>

#include "core.h"

namespace outboard {
namespace {

constexpr size_t kMaxSpareBlocks = 1024, kMaxSpareBytes = 256 << 20;
constexpr Id kDefaultPool = 1;

struct Spare {
  DevPtr address;
  Range range;
  Id stream;
};
auto& spares = *new std::deque<Spare>;  // The oldest is first.
size_t spare_bytes = 0;

void release_oldest() {
  const Spare oldest = spares.front();
  spares.pop_front(), spare_bytes -= oldest.range.size;
  const Using scope(oldest.range.context);
  send_cuMemFreeAsync(oldest.address, oldest.stream);
}

int settle_stream(Id& stream, Id& context) {
  TRY(resolve_stream(stream));
  stream = std::max(stream, kLegacyStream);
  return ob_cuStreamGetCtx(stream, &context);
}

int allocate_from(Id pool, DevPtr* address, size_t size, Id stream) {
  Id context;
  TRY(settle_stream(stream, context));
  if (!address || !size) return address ? give(address, 0) : kInvalidValue;
  const auto found = std::find_if(spares.rbegin(), spares.rend(), [&](const Spare& each) {
    const Range& range = each.range;
    return each.stream == stream && range.context == context && range.size == size &&
           range.pool == pool;
  });
  if (found != spares.rend() && !state.poison) {
    on_device[*address = found->address] = found->range;
    spare_bytes -= size, spares.erase(std::next(found).base());
    return 0;
  }
  const auto take = [&](DevPtr* made, size_t wanted) {
    return pool == kDefaultPool ? send_cuMemAllocAsync(made, wanted, stream)
                                : send_cuMemAllocFromPoolAsync(made, wanted, pool, stream);
  };
  const Using scope(context);
  TRY(allocate(address, size, {take, [&](DevPtr at) { return send_cuMemFreeAsync(at, stream); }}));
  Range& range = on_device[*address];
  range.is_pooled = true, range.pool = is_capturing(stream) ? 0 : pool;
  return 0;
}

size_t bytes_of_pool_attribute(int attribute) { return attribute <= 3 ? 4 : 8; }

}  // namespace

bool release_spare_blocks() {
  const bool had_any = !spares.empty();
  while (!spares.empty()) release_oldest();
  return had_any;
}

}  // namespace outboard

int ob_cuMemAllocAsync(DevPtr* address, size_t size, Id stream) {
  return allocate_from(kDefaultPool, address, size, stream);
}

int ob_cuMemAllocFromPoolAsync(DevPtr* address, size_t size, Id pool, Id stream) {
  return find(pool, Type::kPool) ? allocate_from(pool, address, size, stream) : kInvalidValue;
}

int ob_cuMemFreeAsync(DevPtr address, Id stream) {
  Id context;
  TRY(settle_stream(stream, context));
  const auto found = on_device.find(address);
  if (found == on_device.end() || !found->second.is_freeable) return address ? kInvalidValue : 0;
  const Range range = found->second;
  if (range.pool && range.context == context && range.size <= kMaxSpareBytes &&
      !is_any_capturing()) {
    spares.push_back({address, range, stream}), spare_bytes += range.size;
    while (spares.size() > kMaxSpareBlocks || spare_bytes > kMaxSpareBytes) release_oldest();
  } else {
    state.must_wait = is_capturing(stream) && (range.pool || !range.is_pooled);  // It is refused.
    TRY(send_cuMemFreeAsync(address, stream));
  }
  on_device.erase(address);
  return 0;
}

int ob_cuDeviceGetDefaultMemPool(Id* pool, int device) {
  TRY(check_device(device));
  Id& known = state.devices[device].pool;
  if (!find(known, Type::kPool)) TRY(send_cuDeviceGetDefaultMemPool(&known, device));
  return pool ? give(pool, known) : kInvalidValue;
}

// No other pool can be made a device's own.
int ob_cuDeviceGetMemPool(Id* pool, int device) {
  return ob_cuDeviceGetDefaultMemPool(pool, device);
}

int ob_cuMemPoolCreate(Id* pool, const void* properties) {
  constexpr int kPinned = 1, kOnADevice = 1;
  if (!properties) return kInvalidValue;
  if (read_at<int>(properties) != kPinned || read_at<int>(properties, 8) != kOnADevice)
    return lacks("A pool of memory that is not the GPU's own");
  return send_cuMemPoolCreate(pool, properties);
}

int ob_cuMemPoolDestroy(Id pool) {
  release_spare_blocks();
  TRY(send_cuMemPoolDestroy(pool));
  for (auto& [address, range] : on_device)
    if (range.pool == pool) range.pool = 0;
  return 0;
}

int ob_cuMemPoolTrimTo(Id pool, size_t kept) {
  if (release_spare_blocks()) TRY(send_finish_context());  // Only then are they the pool's again.
  return send_cuMemPoolTrimTo(pool, kept);
}

int ob_cuMemPoolGetAttribute(Id pool, int attribute, void* value) {
  if (!value) return kInvalidValue;
  if (release_spare_blocks()) TRY(send_finish_context());
  uint64_t wide;
  TRY(send_cuMemPoolGetAttribute(pool, attribute, &wide));
  return std::memcpy(value, &wide, bytes_of_pool_attribute(attribute)), 0;
}

int ob_cuMemPoolSetAttribute(Id pool, int attribute, const void* value) {
  if (!value) return kInvalidValue;
  uint64_t wide = 0;
  std::memcpy(&wide, value, bytes_of_pool_attribute(attribute));
  return send_cuMemPoolSetAttribute(pool, attribute, &wide);
}

int ob_cuMemPoolSetAccess(Id pool, const void* access, size_t count) {
  constexpr size_t kAccessBytes = 12;
  for (size_t n = 0; n < count; ++n)
    TRY(send_cuMemPoolSetAccess(pool, static_cast<const char*>(access) + n * kAccessBytes, 1));
  return 0;
}
