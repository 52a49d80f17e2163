// The record of launches and products that STAND_IN_RECORD names: a line for each, with the device,
// the name, and then each argument's bytes in hexadecimal.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "state.h"

namespace stand_in {

bool is_recording() {
  static const bool is_set = getenv("STAND_IN_RECORD");
  return is_set;
}

void record(const std::string& name, const std::vector<std::string_view>& arguments) {
  if (!is_recording()) return;
  const Lock lock(mutex);
  static FILE* const file = fopen(getenv("STAND_IN_RECORD"), "a");
  fprintf(file, "%d %s", current_device, name.c_str());
  for (const std::string_view argument : arguments) {
    fputc(' ', file);
    for (const unsigned char byte : argument) fprintf(file, "%02x", byte);
  }
  fputc('\n', file), fflush(file);
}

}  // namespace stand_in
