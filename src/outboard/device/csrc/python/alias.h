// The native half of the cuda alias. device/alias has the rest.
#pragma once

#include "python/callbacks.h"

namespace outboard {

// From now on cuda:N means rgpu:N, for N below `gpus`. Called once, with the GIL.
void alias_cuda(int gpus);
// Returns that number, or 0 without the alias.
int asked_gpus();

// CUDA_VISIBLE_DEVICES has left this many.
void show_gpus(int gpus);

// A program sees the name that it uses: cuda, unless it imports rgpu and never names cuda itself.
bool shows_cuda();
void note_rgpu_import();

}  // namespace outboard
