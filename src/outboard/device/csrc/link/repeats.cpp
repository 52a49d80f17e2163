#include "link/repeats.h"

namespace outboard {
namespace {

constexpr int kHashBits = 16;
constexpr size_t kMinRepeatBytes = 12;  // A shorter one saves little, and costs the server time.

}  // namespace

uint32_t& RepeatFinder::position_of(const char* bytes) {
  uint64_t word;
  std::memcpy(&word, bytes, sizeof word);
  return positions_[word * 0x9e3779b97f4a7c15 >> (64 - kHashBits)];
}

size_t RepeatFinder::shared_bytes(size_t distance, std::string_view rest) const {
  if (distance > std::min(history_.size(), kHistoryBytes)) return 0;
  const auto ends =
      std::mismatch(rest.begin(), rest.end(), history_.end() - distance, history_.end());
  return ends.first - rest.begin();
}

std::string RepeatFinder::pack(std::string_view body) {
  positions_.resize(1 << kHashBits);
  Packer pieces;
  size_t count = 0, packed = 0;
  const auto add_new_bytes = [&](size_t end) {
    if (end == packed) return;
    pieces.binary(body.substr(packed, end - packed));
    ++count;
  };
  for (size_t at = 0; at + kMinRepeatBytes <= body.size();) {
    size_t distance = period_ - at, length = shared_bytes(distance, body.substr(at));
    if (length < kMinRepeatBytes) {
      distance = static_cast<uint32_t>(total_bytes_ - position_of(&body[at]));
      length = shared_bytes(distance, body.substr(at));
    }
    if (length < kMinRepeatBytes) {
      at += 1 + (at - packed) / 64;  // Hurries through tensor data.
      continue;
    }
    add_new_bytes(at);
    pieces.array(2);
    pieces.natural(distance);
    pieces.natural(length);
    ++count;
    period_ = distance + at;
    packed = at += length;
  }
  add_new_bytes(body.size());

  for (size_t at = 0; at + sizeof(uint64_t) <= body.size(); at += 1 + body.size() / 4096)
    position_of(&body[at]) = total_bytes_ + at;
  if (history_.size() > kHistoryBytes + kMaxUnpackedBytes)
    history_.erase(0, history_.size() - kHistoryBytes);
  history_ += body;
  total_bytes_ += body.size();
  Packer start;
  start.array(count);
  return std::string(start.view()) += pieces.view();
}

}  // namespace outboard
