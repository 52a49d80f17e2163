// Where in the user's program each operation was called, so that a late error can say so.
#pragma once

#include <cstdint>
#include <tuple>

#include "link/site.h"
#include "python/callbacks.h"

namespace outboard {

// Whose code a frame runs. The innermost frame of the highest rank is the site.
enum class Owner { kFramework, kLibrary, kUser };

// The owner of the innermost Python frame, or of the innermost that is not the framework's.
Owner caller(bool past_framework);

// Takes the GIL briefly, so call it before locking anything.
Site current_site();

// The line in a library through which this thread's last current_site() came, if that gave `site`.
Site library_site_under(Site site);

// Returns the file, the line (0 if unknown), and whether this was the backward of that line.
// The caller holds the GIL.
std::tuple<py::object, int, bool> describe_site(Site site);

}  // namespace outboard
