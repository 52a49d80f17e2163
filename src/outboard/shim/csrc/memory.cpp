// Memory. Device pointers are the server's own, since kernels store them in data. Their
// ranges are reserved in this process, so that no address can mean both sides.
#include <sys/mman.h>

#include <set>
#include <utility>

#include "core.h"

namespace outboard {
namespace {

constexpr size_t kBlockBytes = 2 << 20;
constexpr int kMaxClashes = 12;

auto& pinned = *new Ranges;
auto& reserved_blocks = *new std::set<DevPtr>;

bool reserve(DevPtr address, size_t size) {
  for (DevPtr block = address / kBlockBytes * kBlockBytes; block < address + size;
       block += kBlockBytes) {
    if (reserved_blocks.count(block)) continue;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    void* const mapped = mmap(reinterpret_cast<void*>(block), kBlockBytes, PROT_NONE, flags, -1, 0);
    if (mapped != reinterpret_cast<void*>(block)) {
      if (mapped != MAP_FAILED) munmap(mapped, kBlockBytes);  // An old kernel takes it for a hint.
      return false;
    }
    reserved_blocks.insert(block);
  }
  return true;
}

int pin(Ptr address, size_t size, unsigned flags, bool is_freeable) {
  TRY(check_context(current_context()));
  if (flags & 2) return lacks("Host memory that is mapped into the GPU");
  const auto next = pinned.lower_bound(DevPtr(address));
  if (is_pinned(DevPtr(address)) || (next != pinned.end() && next->first - DevPtr(address) < size))
    return kAlreadyRegistered;
  pinned[DevPtr(address)] = {size, current_context(), is_freeable};
  return 0;
}

}  // namespace

Ranges::value_type* holding(Ranges& ranges, DevPtr address) {
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return nullptr;
  return address - (--after)->first < after->second.size ? &*after : nullptr;
}

int check_range(DevPtr address, size_t count, size_t item) {
  TRY(link_status());
  const auto* found = holding(on_device, address);
  const bool fits =
      found && address % item == 0 && count <= (found->first + found->second.size - address) / item;
  return fits || count == 0 ? 0 : kInvalidValue;
}

bool is_reserved(DevPtr address) {
  return reserved_blocks.count(address / kBlockBytes * kBlockBytes);
}

// On a clash with this process's own memory, hold that block and more, and ask again.
int allocate(DevPtr* address, size_t size, const Allocator& allocator) {
  if (!address) return kInvalidValue;
  std::vector<DevPtr> held;
  int status = allocator.take(address, size);
  if (status == kOutOfMemory && release_spare_blocks() && !send_finish_context())
    status = allocator.take(address, size);
  for (int clashes = 0; !status && !reserve(*address, size); ++clashes) {
    held.push_back(*address);
    size_t filler_size = kBlockBytes << clashes;
    if (DevPtr filler; !allocator.take(&filler, filler_size)) held.push_back(filler);
    if (clashes == kMaxClashes)
      say_once("The GPU's addresses keep clashing with this program's own. Run it again.");
    status = clashes == kMaxClashes ? kOutOfMemory : allocator.take(address, size);
  }
  for (const DevPtr each : held) allocator.release(each);
  if (!status) on_device[*address] = {size, current_context(), true};
  return status;
}

bool is_pinned(DevPtr address) { return holding(pinned, address); }

void note_global(DevPtr address, size_t size, Id context) {
  reserve(address, size);
  on_device[address] = {size, context, false};
}

void forget_memory(Id context) {
  for (auto each = on_device.begin(); each != on_device.end();)
    each = each->second.context == context ? on_device.erase(each) : std::next(each);
}

}  // namespace outboard

int ob_cuMemAlloc_v2(DevPtr* address, size_t size) {
  return allocate(address, size, {send_cuMemAlloc_v2, send_cuMemFree_v2});
}

int ob_cuMemAllocPitch_v2(DevPtr* address, size_t* pitch, size_t width, size_t rows,
                          unsigned item) {
  if (!pitch) return kInvalidValue;
  const auto take = [&](DevPtr* made, size_t& size) {
    if (made != address) return send_cuMemAlloc_v2(made, size);
    TRY(send_cuMemAllocPitch_v2(made, pitch, width, rows, item));
    return give(&size, *pitch * rows);
  };
  return allocate(address, 0, {take, send_cuMemFree_v2});
}

int ob_cuMemGetInfo_v2(size_t* free, size_t* total) {
  release_spare_blocks();
  return send_cuMemGetInfo_v2(free, total);
}

int ob_cuMemFree_v2(DevPtr address) {
  const auto found = on_device.find(address);
  if (found == on_device.end() || !found->second.is_freeable)
    return address ? kInvalidValue : link_status();
  const Using scope(found->second.context);
  on_device.erase(found), note_synchronized();
  return send_cuMemFree_v2(address);
}

int ob_cuMemGetAddressRange_v2(DevPtr* base, size_t* size, DevPtr address) {
  const auto* found = holding(on_device, address);
  if (!found) return kInvalidValue;
  give(base, found->first);
  return give(size, found->second.size);
}

int ob_cuMemAllocHost_v2(Ptr* address, size_t size) { return ob_cuMemHostAlloc(address, size, 0); }

int ob_cuMemHostAlloc(Ptr* address, size_t size, unsigned flags) {
  if (size == 0) return give(address, nullptr);
  if (posix_memalign(address, 4096, size)) return kOutOfMemory;
  const int status = pin(*address, size, flags, true);
  if (status) free(std::exchange(*address, nullptr));
  return status;
}

int ob_cuMemFreeHost(Ptr address) {
  const auto found = pinned.find(DevPtr(address));
  if (found == pinned.end() || !found->second.is_freeable) return address ? kInvalidValue : 0;
  pinned.erase(found);
  free(address);
  return 0;
}

int ob_cuMemHostRegister_v2(Ptr address, size_t size, unsigned flags) {
  return address && size ? pin(address, size, flags, false) : kInvalidValue;
}

int ob_cuMemHostUnregister(Ptr address) {
  const auto found = pinned.find(DevPtr(address));
  if (found == pinned.end() || found->second.is_freeable) return kNotRegistered;
  pinned.erase(found);
  return 0;
}

int ob_cuPointerGetAttributes(unsigned count, int* attributes, Ptr* values, DevPtr address) {
  TRY(link_status());
  if (!attributes || !values) return kInvalidValue;
  const auto* there = holding(on_device, address);
  const auto* range = there ? there : holding(pinned, address);
  const Object* context = range ? find(range->second.context, Type::kContext) : nullptr;
  for (unsigned n = 0; n < count; ++n) {
    const auto wide = [&](uint64_t value) { give(static_cast<uint64_t*>(values[n]), value); };
    const auto narrow = [&](int value) { give(static_cast<int*>(values[n]), value); };
    switch (attributes[n]) {
      case 1:
        wide(range ? range->second.context : 0);
        break;
      case 2:
        narrow(there ? kDeviceMemory : range ? kHostMemory : 0);
        break;
      case 3:
        wide(there ? address : 0);
        break;
      case 4:
        wide(there ? 0 : address);
        break;
      case 8:
        narrow(0);
        break;  // Nothing is managed.
      case 9:
        narrow(context ? context->device : -2);
        break;
      case 11:
        wide(range ? range->first : 0);
        break;
      case 12:
        wide(range ? range->second.size : 0);
        break;
      default:
        return lacks("Pointer attribute " + std::to_string(attributes[n]));
    }
  }
  return 0;
}

int ob_cuPointerGetAttribute(Ptr value, int attribute, DevPtr address) {
  if (!value || !(holding(on_device, address) || is_pinned(address))) return kInvalidValue;
  return ob_cuPointerGetAttributes(1, &attribute, &value, address);
}
