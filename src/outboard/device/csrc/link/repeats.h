// Writes a batch of commands as pieces of earlier ones. wire/repeats.py has the form.
#pragma once

#include <string>
#include <vector>

#include "link/packer.h"

namespace outboard {

class RepeatFinder {
 public:
  // The body has at most kMaxUnpackedBytes.
  std::string pack(std::string_view body);

 private:
  uint32_t& position_of(const char* bytes);
  size_t shared_bytes(size_t distance, std::string_view rest) const;

  std::string history_;              // Its last kHistoryBytes are what the server has.
  uint32_t total_bytes_ = 0;         // It may wrap around: a position is only a guess.
  std::vector<uint32_t> positions_;  // By hash of 8 bytes: their last position in the stream.
  size_t period_ = 0;                // The distance of the last match, which is tried first.
};

}  // namespace outboard
