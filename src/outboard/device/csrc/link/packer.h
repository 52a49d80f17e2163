// Writes MessagePack. A typical call fits in the inline buffer, so packing it allocates nothing.
#pragma once

#include <c10/core/Scalar.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <string_view>

#include "link/protocol.h"

namespace outboard {

class Packer {
 public:
  std::string_view view() const { return {bytes_.data(), bytes_.size()}; }

  void raw(std::string_view packed) { bytes_.append(packed.begin(), packed.end()); }
  void nil() { byte(0xc0); }
  void boolean(bool value) { byte(value ? 0xc3 : 0xc2); }

  C10_ALWAYS_INLINE void natural(uint64_t value) {
    value < 0x80 ? byte(value) : wide_natural(value);
  }

  C10_ALWAYS_INLINE void integer(int64_t value) {
    value >= 0 ? natural(value) : negative_integer(value);
  }

  void real(double value) {
    if (std::abs(value) <= std::numeric_limits<float>::max() &&
        static_cast<float>(value) == value) {
      return big_endian<uint32_t>(0xca, bits_of<uint32_t>(static_cast<float>(value)));
    }
    big_endian<uint64_t>(0xcb, bits_of<uint64_t>(value));
  }

  // Keeps the scalar's kind, and every bit of its value.
  void scalar(const c10::Scalar& value) {
    if (value.isFloatingPoint()) return real(value.toDouble());
    if (value.isBoolean()) return boolean(value.toBool());
    if (value.isComplex()) {
      const auto number = value.toComplexDouble();
      byte(0xd8);  // An extension of 16 bytes.
      byte(kComplexExtension);
      return raw({reinterpret_cast<const char*>(&number), sizeof number});
    }
    if (value.type() == c10::ScalarType::UInt64) return natural(value.toUInt64());
    integer(value.toLong());
  }

  void text(std::string_view value) {
    value.size() < 32 ? byte(0xa0 | value.size()) : big_endian<uint32_t>(0xdb, value.size());
    raw(value);
  }

  void binary(std::string_view value) {
    value.size() <= 0xff ? big_endian<uint8_t>(0xc4, value.size())
                         : big_endian<uint32_t>(0xc6, value.size());
    raw(value);
  }

  C10_ALWAYS_INLINE void array(size_t length) {
    length < 16 ? byte(0x90 | length) : long_array(length);
  }

  void integers(c10::IntArrayRef values) {
    array(values.size());
    for (const int64_t value : values) integer(value);
  }

  // Starts a record. The caller then writes its fields.
  template <auto tag, size_t fields = fields_of(tag).all>
  C10_ALWAYS_INLINE void record() {
    static_assert(fields_of(tag).required <= fields && fields <= fields_of(tag).all);
    array(fields + 1);
    natural(static_cast<uint64_t>(tag));
  }

 private:
  template <typename To, typename From>
  static To bits_of(From value) {
    To bits;
    std::memcpy(&bits, &value, sizeof bits);
    return bits;
  }

  // A call packs dozens of single bytes, and a function call for each would be most of that work.
  C10_ALWAYS_INLINE void byte(uint8_t value) {
    const size_t size = bytes_.size();
    if (C10_UNLIKELY(size == bytes_.capacity())) grow();
    bytes_.set_size(size + 1);
    bytes_.data()[size] = static_cast<char>(value);
  }

  C10_NOINLINE void grow() { bytes_.reserve(2 * bytes_.capacity()); }

  void wide_natural(uint64_t value) {
    if (value <= 0xff) return big_endian<uint8_t>(0xcc, value);
    if (value <= 0xffff) return big_endian<uint16_t>(0xcd, value);
    if (value <= 0xffffffff) return big_endian<uint32_t>(0xce, value);
    big_endian<uint64_t>(0xcf, value);
  }

  void negative_integer(int64_t value) {
    value >= -32 ? byte(value) : big_endian<uint64_t>(0xd3, value);
  }

  void long_array(size_t length) {
    length <= 0xffff ? big_endian<uint16_t>(0xdc, length) : big_endian<uint32_t>(0xdd, length);
  }

  template <typename Word>
  void big_endian(uint8_t marker, uint64_t value) {
    byte(marker);
    for (int shift = 8 * (sizeof(Word) - 1); shift >= 0; shift -= 8) byte(value >> shift);
  }

  c10::SmallVector<char, 256> bytes_;
};

// Packs a command whose fields are all natural numbers.
template <Command command, typename... Fields>
Packer pack_command(const Fields&... fields) {
  Packer packer;
  packer.record<command, sizeof...(fields)>();
  (packer.natural(static_cast<uint64_t>(fields)), ...);
  return packer;
}

}  // namespace outboard
