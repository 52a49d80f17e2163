// The layouts of kernels' arguments, read from their cubins, as a driver would know them.
#include <dlfcn.h>
#include <elf.h>

#include <cstring>

#include "state.h"

namespace stand_in {
namespace {

template <typename T>
T at(const char* bytes, size_t offset) {
  T value;
  memcpy(&value, bytes + offset, sizeof value);
  return value;
}

// A kernel's section is a list of records, each with a format, a kind and a size.
Layout layout_in(const char* info, size_t size) {
  constexpr uint8_t kSized = 4, kArgument = 0x17, kLargeArgument = 0x45;
  Layout layout;
  for (const char* each = info; each < info + size;
       each += 4 + (*each == kSized ? at<uint16_t>(each, 2) : 0)) {
    if (*each != kSized || (each[1] != kArgument && each[1] != kLargeArgument)) continue;
    const size_t index = at<uint16_t>(each, 8);
    layout.resize(std::max(layout.size(), index + 1));
    layout[index] = {at<uint16_t>(each, 10),
                     each[1] == kArgument ? at<uint32_t>(each, 12) >> 18 : at<uint16_t>(each, 12)};
  }
  return layout;
}

Layouts in_cubin(const char* cubin) {
  const auto elf = at<Elf64_Ehdr>(cubin, 0);
  const auto section = [&](int n) {
    return at<Elf64_Shdr>(cubin, elf.e_shoff + n * elf.e_shentsize);
  };
  Layouts found;
  for (int n = 0; n < elf.e_shnum; ++n) {
    const std::string name = cubin + section(elf.e_shstrndx).sh_offset + section(n).sh_name;
    if (name.starts_with(".nv.info."))
      found[name.substr(9)] = layout_in(cubin + section(n).sh_offset, section(n).sh_size);
  }
  return found;
}

Layouts in_entry(const char* entry) {
  const char* const payload = entry + at<uint32_t>(entry, 4);
  const size_t packed_size = at<uint32_t>(entry, 16);
  if (packed_size == 0) return in_cubin(payload);
  std::string cubin(at<uint64_t>(entry, 56), 0);
  using Unpack = size_t (*)(void*, size_t, const void*, size_t);
  const auto unpack = Unpack(dlsym(dlopen("libzstd.so.1", RTLD_NOW), "ZSTD_decompress"));
  const bool is_whole = unpack(cubin.data(), cubin.size(), payload, packed_size) == cubin.size();
  return is_whole ? in_cubin(cubin.data()) : Layouts{};
}

}  // namespace

// A fatbin has an entry for each architecture. The newest that an H100 would look at is taken.
Layouts layouts_in(const void* image) {
  constexpr uint16_t kCubin = 2;
  const char* const bytes = static_cast<const char*>(image);
  if (!strncmp(bytes, ELFMAG, SELFMAG)) return in_cubin(bytes);
  if (strncmp(bytes, "\x50\xed\x55\xba", 4)) return {};
  const char *const first = bytes + at<uint16_t>(bytes, 6), *best = nullptr;
  for (const char* entry = first; entry < first + at<uint64_t>(bytes, 8);
       entry += at<uint32_t>(entry, 4) + at<uint64_t>(entry, 8))
    if (at<uint16_t>(entry, 0) == kCubin && (!best || at<uint32_t>(entry, 28) <= 90)) best = entry;
  return best ? in_entry(best) : Layouts{};
}

}  // namespace stand_in
