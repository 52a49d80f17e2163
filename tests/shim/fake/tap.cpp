// Preloaded in front of the shim, this records each launch as the program makes it.
//
// PyTorch's larger arguments hold bytes that it never set, and those differ from run to run. Within
// one run, the server's driver must see even them.
#include <dlfcn.h>

#include "../../stand_in/images.cpp"
#include "../../stand_in/record.cpp"

using namespace stand_in;

namespace {

struct Kernel {
  const void* image;
  std::string name;
};
auto& images = *new std::map<void*, const void*>;
auto& kernels = *new std::map<const void*, Kernel>;  // By stub, and by handle.
auto& layouts = *new std::map<const void*, Layouts>;

template <typename Result = int, typename... Arguments>
Result pass_on(const char* name, Arguments... arguments) {
  static void* const shim = dlopen("libcudart.so.13", RTLD_NOW);
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(shim, name))(arguments...);
}

void note(const void* handle, dim3 grid, dim3 block, size_t shared, void** arguments) {
  const Lock lock(mutex);
  const auto& [image, name] = kernels.at(handle);
  if (!layouts.count(image)) layouts[image] = layouts_in(image);
  std::vector parts{bytes_of(grid), bytes_of(block), bytes_of(shared)};
  for (const auto& [offset, size] : layouts[image].at(name))
    parts.emplace_back(static_cast<char*>(*arguments++), size);
  record(name, parts);
}

}  // namespace

extern "C" {

void* __cudaRegisterFatBinary(void** wrapper) {
  void* const made = pass_on<void*>(__func__, wrapper);
  return images[made] = wrapper[1], made;
}

void __cudaRegisterFunction(void* library, void* stub, void*, const char* name) {
  kernels[stub] = {images.at(library), name};
  pass_on<void>(__func__, library, stub, name, name, -1, 0L, 0L, 0L, 0L, 0L);
}

int __cudaGetKernel(void** handle, void* stub) {
  const int status = pass_on(__func__, handle, stub);
  const Lock lock(mutex);
  return kernels[*handle] = kernels.at(stub), status;
}

int __cudaLaunchKernel(void* handle, dim3 grid, dim3 block, void** arguments, size_t shared,
                       void* stream) {
  note(handle, grid, block, shared, arguments);
  return pass_on(__func__, handle, grid, block, arguments, shared, stream);
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  note(stub, grid, block, shared, arguments);
  return pass_on<cudaError_t>(__func__, stub, grid, block, arguments, shared, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* stub, void** arguments) {
  note(stub, c->gridDim, c->blockDim, c->dynamicSmemBytes, arguments);
  return pass_on<cudaError_t>(__func__, c, stub, arguments);
}
}
