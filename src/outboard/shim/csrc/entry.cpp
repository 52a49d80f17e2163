// Entering the shim, looking its calls up, and saying what it cannot do.
#include <dlfcn.h>
#include <execinfo.h>
#include <unistd.h>

#include <set>

#include "core.h"

namespace outboard {
namespace {

const Entry* driver_entries;

const ErrorName* name_of(int error) {
  for (const ErrorName* each = kErrorNames; each->words; ++each)
    if (each->code == error) return each;
  return nullptr;
}

// The outermost of a library's functions on the stack is the one that the program called.
std::string call_into(const Dl_info& library) {
  void* frames[64];
  std::string name;
  for (int n = 0, count = backtrace(frames, std::size(frames)); n < count; ++n)
    if (Dl_info at; dladdr(frames[n], &at) && at.dli_fbase == library.dli_fbase)
      name = at.dli_sname ? at.dli_sname : "";
  return name;
}

}  // namespace

Thread& this_thread() {
  thread_local Thread& own = *new Thread;  // Exit handlers run after a thread's destructors.
  return own;
}

void say(const std::string& text) {
  std::string shown = text;
  for (char& letter : shown)
    if (static_cast<unsigned char>(letter) < ' ') letter = ' ';
  fprintf(stderr, "outboard: %s\n", shown.c_str());
}

void say_once(const std::string& text) {
  static auto& said = *new std::set<std::string>;
  if (said.insert(text).second) say(text);
}

int lacks(const std::string& what) {
  say_once(what + " is not implemented in the CUDA shim. `outboard run --on-host` needs no shim.");
  return kNotSupported;
}

}  // namespace outboard

void ob_enter(int is_per_thread, Ptr caller) {
  state.mutex.lock();
  this_thread().default_stream = is_per_thread ? kPerThreadStream : 0;
  this_thread().caller = caller;
}

void ob_leave() { state.mutex.unlock(); }

void ob_lacks(const char* name) {
  const std::lock_guard lock(state.mutex);
  lacks(name);
}

// For what has no way to return an error.
void ob_end_program() {
  fflush(nullptr);
  _exit(1);
}

void ob_set_entries(const Entry* entries) { driver_entries = entries; }

// The newest ABI that is not above the version. An unknown name is no error.
int ob_cuGetProcAddress_v2(const char* name, Ptr* function, int version, size_t flags, int* found) {
  if (!name || !function) return kInvalidValue;
  if (!driver_entries) dlopen("libcuda.so.1", RTLD_NOW);
  const int is_per_thread = (flags & 2) != 0;
  const Entry* best = nullptr;
  bool is_known = false;
  for (const Entry* each = driver_entries; each && each->name; ++each) {
    if (std::strcmp(each->name, name)) continue;
    is_known = true;
    if (each->since > version || each->is_per_thread > is_per_thread) continue;
    if (!best ||
        std::pair(each->since, each->is_per_thread) > std::pair(best->since, best->is_per_thread))
      best = each;
  }
  *function = best ? best->function : nullptr;
  return give(found, best ? 0 : is_known ? 2 : 1);
}

int ob_cuGetProcAddress(const char* name, Ptr* function, int version, size_t flags) {
  return ob_cuGetProcAddress_v2(name, function, version, flags, nullptr);
}

// NVIDIA's own runtime and libraries start by asking for private tables, which we do not imitate.
int ob_cuGetExportTable(Ptr* table, Ptr) {
  *table = nullptr;
  Dl_info caller{};
  dladdr(this_thread().caller, &caller);
  const std::string file = caller.dli_fname ? caller.dli_fname : "This program";
  const std::string base = file.substr(file.rfind('/') + 1);
  if (base.find("nvrtc") != base.npos || base.find("nvJitLink") != base.npos)
    return kNotSupported;  // They go on without.
  const std::string call = call_into(caller);
  if (base.rfind("libcu", 0) == 0 || base.rfind("libnccl", 0) == 0)
    lacks((call.empty() ? "" : call + " of ") + "NVIDIA's " + base);
  else if (file.find("-packages/") != file.npos)
    say_once(file +
             " has the CUDA runtime linked in statically, so the shim cannot serve its package.");
  else
    say_once(file +
             " has the CUDA runtime linked in statically, and the shim cannot serve it. Rebuild "
             "with `nvcc -cudart shared` (CMake: -DCMAKE_CUDA_RUNTIME_LIBRARY=Shared).");
  return kNotSupported;
}

// PyTorch listens to the driver's log of errors. Ours has no entries: they go to stderr.
int ob_cuLogsRegisterCallback(Ptr callback, Ptr, Ptr* handle) {
  return callback ? give(handle, Ptr(++state.last_id)) : kInvalidValue;
}
int ob_cuLogsUnregisterCallback(Ptr handle) { return handle ? 0 : kInvalidValue; }

int ob_cuGetErrorName(int error, Ptr* text) {
  const ErrorName* found = name_of(error);
  give(text, found ? const_cast<char*>(found->driver) : nullptr);
  return found && found->driver ? 0 : kInvalidValue;
}

int ob_cuGetErrorString(int error, Ptr* text) {
  TRY(ob_cuGetErrorName(error, text));
  return give(text, const_cast<char*>(name_of(error)->words));
}

const char* ob_cudaGetErrorString(int error) {
  return name_of(error) ? name_of(error)->words : "unrecognized error code";
}

const char* ob_cudaGetErrorName(int error) {
  return name_of(error) && name_of(error)->runtime ? name_of(error)->runtime
                                                   : ob_cudaGetErrorString(-1);
}
