// Pinned memory. A socket gains nothing from locked pages, so it is ordinary memory that reports
// as pinned.
#pragma once

#include <c10/core/Allocator.h>

namespace outboard {

c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);
void register_pinned_factories();

}  // namespace outboard
