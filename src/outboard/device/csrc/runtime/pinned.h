// Pinned memory. A socket gains nothing from locked pages, so it is ordinary memory that reports
// as pinned.
#pragma once

#include <c10/core/Allocator.h>

namespace outboard {

c10::Allocator* pinned_allocator();
// The block that starts here, or null. A share of it outlives its tensor, for a copy on its way.
std::shared_ptr<char[]> pinned_block(const void* data);
inline bool is_pinned(const void* data) { return pinned_block(data) != nullptr; }
void register_pinned_factories();

}  // namespace outboard
