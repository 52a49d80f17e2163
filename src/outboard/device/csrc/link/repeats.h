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
  uint32_t& place_for(const char* bytes);
  size_t shared_bytes(size_t distance, std::string_view rest) const;

  std::string history_;           // Its last kHistoryBytes are what the server has.
  uint32_t total_bytes_ = 0;      // It may wrap around: a place is only a guess, and is checked.
  std::vector<uint32_t> places_;  // Where in all packed bytes some with this hash last began.
  size_t period_ = 0;  // How far back the last repeat was from the bytes that it stood for.
};

}  // namespace outboard
