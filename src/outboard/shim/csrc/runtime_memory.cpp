// The runtime's memory, symbols and copies.
#include "core.h"

namespace outboard {
namespace {

auto& variables = *new std::unordered_map<Ptr, std::pair<Id, std::string>>;

int copy_of_kind(DevPtr to, size_t to_pitch, DevPtr from, size_t from_pitch, size_t width,
                 size_t rows, int kind, std::optional<Id> stream) {
  TRY(ob_prepare_runtime(true));
  if (kind < 0 || kind > 4) return kInvalidDirection;
  // A side that is said to be the device must be. As with CUDA, the address decides the rest.
  const auto side = [](bool is_device) { return is_device ? Side::kDevice : Side::kEither; };
  return copy({to, to_pitch, side(kind == 1)}, {from, from_pitch, side(kind == 2)}, width, rows,
              stream);
}

int find_symbol(Ptr symbol, DevPtr* address, size_t* size) {
  TRY(ob_prepare_runtime(true));
  const auto found = variables.find(symbol);
  if (found == variables.end()) return kInvalidSymbol;
  return ob_cuLibraryGetGlobal(address, size, found->second.first, found->second.second.c_str());
}

int copy_symbol(Ptr symbol, DevPtr other, size_t size, size_t offset, int kind, bool is_target,
                std::optional<Id> stream) {
  DevPtr start;
  size_t room;
  TRY(find_symbol(symbol, &start, &room));
  if (offset > room || size > room - offset) return kInvalidValue;
  return copy_of_kind(is_target ? start + offset : other, 0, is_target ? other : start + offset, 0,
                      size, 1, kind, stream);
}

// One end of cudaMemcpy3DParms, and of cudaMemcpy3DPeerParms, which adds a device to each.
struct Volume {
  Ptr array;
  size_t x, y, z;
  Pitched memory;

  DevPtr slice(size_t n) const {
    return memory.address + ((z + n) * memory.height + y) * memory.pitch + x;
  }
};

int copy_3d(const void* description, bool is_peer, std::optional<Id> stream) {
  if (!description) return kInvalidValue;
  const size_t step = sizeof(Volume) + 8 * is_peer;
  const auto from = read_at<Volume>(description), to = read_at<Volume>(description, step);
  const auto extent = read_at<Extent>(description, 2 * step);
  const int kind = is_peer ? 3 : read_at<int>(description, 2 * step + sizeof extent);
  if (from.array || to.array) return lacks("Copying a CUDA array");
  for (size_t n = 0; n < extent.depth; ++n)
    TRY(copy_of_kind(to.slice(n), to.memory.pitch, from.slice(n), from.memory.pitch, extent.width,
                     extent.height, kind, stream));
  return 0;
}

int copy_between(DevPtr to, int to_device, DevPtr from, int from_device, size_t size,
                 std::optional<Id> stream) {
  TRY(ob_prepare_runtime(true));
  TRY(check_device(to_device));
  TRY(check_device(from_device));
  return copy({to, 0, Side::kDevice}, {from, 0, Side::kDevice}, size, 1, stream);
}

}  // namespace
}  // namespace outboard

void ob___cudaRegisterVar(Id library, Ptr shadow, Ptr, const char* name, int, size_t, int, int) {
  variables[shadow] = {library, name};
}

void ob___cudaRegisterManagedVar(Id, Ptr, Ptr, const char* name, int, size_t, int, int) {
  lacks(std::string("The __managed__ variable ") + name);
  ob_end_program();  // It would use a null pointer.
}

int ob_cudaMalloc(DevPtr* address, size_t size) {
  TRY(ob_prepare_runtime(true));
  return size ? ob_cuMemAlloc_v2(address, size) : give(address, 0);
}

int ob_cudaMallocPitch(DevPtr* address, size_t* pitch, size_t width, size_t rows) {
  TRY(ob_prepare_runtime(true));
  return width && rows ? ob_cuMemAllocPitch_v2(address, pitch, width, rows, 16)
                       : give(address, 0) + give(pitch, 0);
}

int ob_cudaPointerGetAttributes(void* attributes, DevPtr address) {
  struct {
    int type, device;
    DevPtr there, here;
    long reserved[8];
  } found{};
  int wanted[] = {2, 9, 3, 4};
  Ptr values[] = {&found.type, &found.device, &found.there, &found.here};
  TRY(start_runtime());
  TRY(ob_cuPointerGetAttributes(4, wanted, values, address));
  std::memcpy(attributes, &found, sizeof found);
  return 0;
}

int ob_cudaMemcpy(DevPtr to, DevPtr from, size_t size, int kind) {
  return copy_of_kind(to, 0, from, 0, size, 1, kind, {});
}
int ob_cudaMemcpyAsync(DevPtr to, DevPtr from, size_t size, int kind, Id stream) {
  return copy_of_kind(to, 0, from, 0, size, 1, kind, stream);
}

int ob_cudaMemcpy2D(DevPtr to, size_t to_pitch, DevPtr from, size_t from_pitch, size_t width,
                    size_t rows, int kind) {
  return copy_of_kind(to, to_pitch, from, from_pitch, width, rows, kind, {});
}

int ob_cudaMemcpy2DAsync(DevPtr to, size_t to_pitch, DevPtr from, size_t from_pitch, size_t width,
                         size_t rows, int kind, Id stream) {
  return copy_of_kind(to, to_pitch, from, from_pitch, width, rows, kind, stream);
}

int ob_cudaMemcpyToSymbol(Ptr symbol, DevPtr from, size_t size, size_t offset, int kind) {
  return copy_symbol(symbol, from, size, offset, kind, true, {});
}

int ob_cudaMemcpyToSymbolAsync(Ptr symbol, DevPtr from, size_t size, size_t offset, int kind,
                               Id stream) {
  return copy_symbol(symbol, from, size, offset, kind, true, stream);
}

int ob_cudaMemcpyFromSymbol(DevPtr to, Ptr symbol, size_t size, size_t offset, int kind) {
  return copy_symbol(symbol, to, size, offset, kind, false, {});
}

int ob_cudaMemcpyFromSymbolAsync(DevPtr to, Ptr symbol, size_t size, size_t offset, int kind,
                                 Id stream) {
  return copy_symbol(symbol, to, size, offset, kind, false, stream);
}

int ob_cudaGetSymbolAddress(DevPtr* address, Ptr symbol) {
  return find_symbol(symbol, address, nullptr);
}
int ob_cudaGetSymbolSize(size_t* size, Ptr symbol) { return find_symbol(symbol, nullptr, size); }

int ob_cudaMalloc3D(Pitched* made, Extent extent) {
  size_t rows;
  if (__builtin_mul_overflow(extent.height, extent.depth, &rows)) return kOutOfMemory;
  made->width = extent.width, made->height = extent.height;
  return ob_cudaMallocPitch(&made->address, &made->pitch, extent.width, rows);
}

int ob_cudaMemcpy3D(const void* copy) { return copy_3d(copy, false, {}); }
int ob_cudaMemcpy3DAsync(const void* copy, Id stream) { return copy_3d(copy, false, stream); }
int ob_cudaMemcpy3DPeer(const void* copy) { return copy_3d(copy, true, {}); }
int ob_cudaMemcpy3DPeerAsync(const void* copy, Id stream) { return copy_3d(copy, true, stream); }

int ob_cudaMemcpyPeer(DevPtr to, int to_device, DevPtr from, int from_device, size_t size) {
  return copy_between(to, to_device, from, from_device, size, {});
}

int ob_cudaMemcpyPeerAsync(DevPtr to, int to_device, DevPtr from, int from_device, size_t size,
                           Id stream) {
  return copy_between(to, to_device, from, from_device, size, stream);
}

int ob_cudaMemset3D(Pitched to, int value, Extent extent) {
  return ob_cudaMemset3DAsync(to, value, extent, 0);
}

int ob_cudaMemset3DAsync(Pitched to, int value, Extent extent, Id stream) {
  TRY(ob_prepare_runtime(true));
  for (size_t n = 0; n < extent.depth; ++n)
    TRY(ob_cuMemsetD2D8Async(to.address + n * to.height * to.pitch, to.pitch, value, extent.width,
                             extent.height, stream));
  return 0;
}

Channel ob_cudaCreateChannelDesc(int x, int y, int z, int w, int kind) {
  return {x, y, z, w, kind};
}
