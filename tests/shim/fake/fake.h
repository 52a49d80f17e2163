// What the parts of the stand-in driver share. The stand-in cuBLAS runs on its queue too.
#pragma once

#include <cuda.h>

#include <functional>

int fake_queue(std::function<void()> job, CUstream stream);

bool fake_is_capturing(CUstream stream);
int fake_capture(std::function<void()> job, CUstream stream);
int fake_spoil(CUstream stream);
// These two return whether the call was a capture's.
bool fake_capture_event(CUevent event, CUstream stream);
bool fake_join(CUstream stream, CUevent event);
