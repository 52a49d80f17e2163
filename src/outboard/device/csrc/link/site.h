// A line of the user's program, as a number. python/sites.h finds and describes them.
#pragma once

#include <cstdint>

namespace outboard {

using Site = uint32_t;
constexpr Site kUnknownSite = 0;
constexpr Site kBackwardBit = 1u << 31;

}  // namespace outboard
