#include "session/storage.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <queue>

#include "aten/structured.h"
#include "session/capture.h"

namespace outboard {
namespace {

// data_ptr() is made up, and libraries compare its ranges to find shared weights. Each slot owns
// a range that no other live storage has, far above any address that can be mapped.
constexpr int kRangeBits = 40;
constexpr uint64_t kFirstAddress = uint64_t{1} << 62;
constexpr Slot kMaxSlots = 1 << (62 - kRangeBits);
static_assert(kMaxSlots <= kScratchSlots);

// The lowest free slot is reused first. That keeps their numbers short, and makes a step's the same
// as an earlier step's, which need not be sent again. Guarded by process_mutex().
auto& free_slots = *new std::priority_queue<Slot, std::vector<Slot>, std::greater<>>;
auto& slot_owners = *new std::vector<Remote*>;

Remote* make_remote(Session& session, c10::DeviceIndex device, size_t size_bytes,
                    Capture* capture) {
  const std::lock_guard lock(process_mutex());
  if (free_slots.empty()) {
    TORCH_CHECK(slot_owners.size() < kMaxSlots, "rgpu holds at most ", kMaxSlots,
                " tensors at once. Free or stack some.");
    free_slots.push(slot_owners.size());
    slot_owners.push_back(nullptr);
  }
  const Slot slot = free_slots.top();
  free_slots.pop();
  Remote* remote = slot_owners[slot] = new Remote{session, slot, size_bytes, device};
  if (capture) capture->adopt(*remote);
  return remote;
}

void check_storage_size(size_t size_bytes) {
  TORCH_CHECK_WITH(OutOfMemoryError, size_bytes <= uint64_t{1} << kRangeBits,
                   "CUDA out of memory. Tried to allocate ", size_bytes,
                   " bytes on rgpu, where a tensor holds at most 1 TiB. Check the tensor's shape.");
}

void* address_of(const Remote& remote) {
  return reinterpret_cast<void*>(kFirstAddress +
                                 (uint64_t{remote.slot % kScratchSlots} << kRangeBits));
}

c10::DataPtr own(Remote* remote) {
  void* address = remote->size_bytes ? address_of(*remote) : nullptr;
  return {address, remote, release_remote, {kDeviceType, remote->device}};
}

void count_bytes(const Remote& remote, int64_t change_bytes) {
  MemoryWatch& memory = remote.session.memory(remote.device);
  memory.count(change_bytes);
  if (change_bytes == 0 || !c10::memoryProfilingEnabled()) return;
  const auto [live, peak] = memory.live_and_peak();
  c10::reportMemoryUsageToProfiler(address_of(remote), change_bytes, live, peak,
                                   {kDeviceType, remote.device});
}

c10::DataPtr make_data(Session& session, c10::DeviceIndex device, size_t size_bytes,
                       Capture* capture) {
  check_storage_size(size_bytes);
  Remote* remote = make_remote(session, device, size_bytes, capture);
  count_bytes(*remote, size_bytes);
  return own(remote);
}

struct RemoteAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size_bytes) override {
    if (DryRun::is_active()) return {nullptr, {kDeviceType, current_index}};
    Session& session = Session::current();
    check_storage_size(size_bytes);
    const c10::DeviceIndex device = current_index;
    session.check_index(device);
    auto capture = Capture::of(session, current_stream(device));
    if (!capture)
      session.memory(device).before_allocating("Allocating a tensor", size_bytes, size_bytes);
    c10::DataPtr data = make_data(session, device, size_bytes, capture.get());
    const Slot slot = static_cast<Remote*>(data.get_context())->slot;
    const Packer command = pack_command<Command::kAllocate>(slot, size_bytes, uint64_t(device));
    capture ? capture->add(command.view(), current_site()) : session.send(command);
    return data;
  }

  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false,
                                "rgpu cannot copy memory by its address. Use Tensor.clone().");
  }

  // The rest serves torch.accelerator, with the answers of torch.rgpu.
  bool initialized() override { return Session::if_open() != nullptr; }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void emptyCache(c10::MempoolId_t) override { act("empty_cache", current_index); }
  void resetPeakStats(c10::DeviceIndex device) override { act("reset_peak", device); }
  void resetAccumulatedStats(c10::DeviceIndex device) override { act("reset_accumulated", device); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const py::gil_scoped_acquire gil;
    const py::object figures = call_python("memory_figures", "measure", device);
    const auto read = [&](const std::string& name, c10::CachingAllocator::StatArray& pools) {
      const char* pool_names[] = {".all.", ".small_pool.", ".large_pool."};
      for (size_t i = 0; i < std::size(pool_names); ++i) {
        const auto figure = [&](const char* kind) {
          return figures.attr("get")(name + pool_names[i] + kind, 0).cast<int64_t>();
        };
        pools[i] = {figure("current"), figure("peak"), figure("allocated"), figure("freed")};
      }
    };
    c10::CachingDeviceAllocator::DeviceStats stats;
    read("allocation", stats.allocation);
    read("segment", stats.segment);
    read("active", stats.active);
    read("allocated_bytes", stats.allocated_bytes);
    read("reserved_bytes", stats.reserved_bytes);
    read("active_bytes", stats.active_bytes);
    read("requested_bytes", stats.requested_bytes);
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const py::gil_scoped_acquire gil;
    return call_python("free_and_total", device).cast<std::pair<size_t, size_t>>();
  }

  static void act(const char* action, c10::DeviceIndex device) {
    const py::gil_scoped_acquire gil;
    call_python("memory_figures", action, device);
  }
};

}  // namespace

void release_remote(void* context) {
  auto* remote = static_cast<Remote*>(context);
  {
    const std::lock_guard lock(process_mutex());
    if (--remote->owners > 0) return;
    // Queued before anyone can reuse the slot.
    remote->capture ? remote->capture->add_free(*remote)
                    : remote->session.link().post_free(remote->slot);
    slot_owners[remote->slot % kScratchSlots] = nullptr;
    free_slots.push(remote->slot % kScratchSlots);
  }
  count_bytes(*remote, -static_cast<int64_t>(remote->size_bytes));
  delete remote;
}

Remote* remote_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(c10::DispatchKey::PrivateUse1) ||
      tensor.key_set().has(c10::DispatchKey::Python))
    return nullptr;
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return storage ? storage.data_ptr().cast_context<Remote>(release_remote) : nullptr;
}

Place place_of(const c10::TensorImpl& tensor) {
  const c10::DataPtr& data = tensor.storage().data_ptr();
  const uint64_t offset_bytes = tensor.storage_offset() * tensor.itemsize();
  if (auto* remote = data.cast_context<Remote>(release_remote)) return {*remote, offset_bytes};
  if (!data.get() && tensor.storage().nbytes() == 0) {  // Made from an empty tensor's null address.
    tensor.storage().set_data_ptr_noswap(device_allocator()->allocate(0));
    return place_of(tensor);
  }
  const uint64_t address = reinterpret_cast<uint64_t>(data.get()) - kFirstAddress;
  const uint64_t slot = address >> kRangeBits, start = address - (slot << kRangeBits);
  const std::lock_guard lock(process_mutex());
  TORCH_CHECK(slot < slot_owners.size() && slot_owners[slot] && start % tensor.itemsize() == 0,
              "This rgpu tensor was made from an address that is not an element of a live rgpu "
              "tensor. Use a view instead.");
  return {*slot_owners[slot], start + offset_bytes};
}

c10::Device device_at(const void* data) {
  const uint64_t slot = (reinterpret_cast<uint64_t>(data) - kFirstAddress) >> kRangeBits;
  const std::lock_guard lock(process_mutex());
  const bool is_live = slot < slot_owners.size() && slot_owners[slot];
  return {kDeviceType, is_live ? slot_owners[slot]->device : current_index};
}

at::Tensor make_output(Session& session, c10::DeviceIndex device, const Layout& layout,
                       Capture* capture) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), layout.size_bytes,
                       make_data(session, device, layout.size_bytes, capture), device_allocator(),
                       /*resizable=*/true);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), layout.dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(layout.sizes),
                                                      layout.strides);
  return tensor;
}

void resize_storage(const c10::Storage& storage, size_t size_bytes) {
  DryRun::abandon_if_active();
  Remote* owned = storage.data_ptr().cast_context<Remote>(release_remote);
  TORCH_CHECK(owned && storage.resizable(), "Trying to resize storage that is not resizable");
  check_storage_size(size_bytes);
  Remote& remote = *owned;
  MemoryWatch& memory = remote.session.memory(remote.device);
  if (size_bytes == remote.size_bytes) return;
  const Packer command = pack_command<Command::kResizeStorage>(remote.slot, size_bytes);
  if (remote.capture) {
    remote.capture->add(command.view(), current_site());
  } else {
    if (size_bytes > remote.size_bytes)
      memory.before_allocating("Resizing a tensor", size_bytes, size_bytes);
    remote.session.send(command);
  }
  ++remote.resizes, ++remote.writes, ++all_resizes;
  count_bytes(remote, -static_cast<int64_t>(remote.size_bytes));
  count_bytes(remote, size_bytes);
  remote.size_bytes = size_bytes;
  storage.set_data_ptr(own(&remote))
      .release_context();  // The same slot: only an empty storage has another address.
  storage.set_nbytes(size_bytes);
}

c10::Allocator* device_allocator() {
  static auto* allocator = new RemoteAllocator;
  return allocator;
}

void register_allocator() { c10::SetAllocator(kDeviceType, device_allocator()); }

}  // namespace outboard
