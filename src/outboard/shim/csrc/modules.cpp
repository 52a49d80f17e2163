// Modules, the linker, and libraries. A library is an image that is kept here, and loaded as a
// module at its first use in each context.
#include <fstream>
#include <set>

#include "crypto.h"
#include "images.h"

namespace outboard {
namespace {

struct Library {
  std::string copy;
  std::string_view image;
  std::string options;
  std::map<Id, Id> modules;  // By context.
  std::map<std::string, Id> kernels;
};
struct Kernel {
  Id library;
  std::string name;
  std::map<Id, Id> functions;
};
struct Linker {
  JitOptions options;
  std::string image;
};

auto& libraries = *new std::unordered_map<Id, Library>;
auto& kernels = *new std::unordered_map<Id, Kernel>;
auto& stubs = *new std::unordered_map<Ptr, Id>;
auto& linkers = *new std::unordered_map<Id, Linker>;

// The server keeps images, from earlier runs too. A small one travels faster than the question.
int load(Id* module, std::string_view image, JitOptions& options) {
  constexpr size_t kSmallBytes = 32 << 10;
  static auto& sent = *new std::set<std::string>;
  TRY(link_status());
  static const auto& crypto = *new Crypto;
  const std::string digest = crypto.sha256(image);
  state.reply.clear();
  if (!sent.insert(digest).second || image.size() > kSmallBytes) {
    const int status =
        send_load_kept(module, digest.data(), options.pairs.size(), options.pairs.data());
    if (status != kFileNotFound) return options.write_logs(status);
  }
  return options.write_logs(
      send_load(module, image.size(), image.data(), options.pairs.size(), options.pairs.data()));
}

Id kernel_named(Id library, const char* name) {
  Id& kernel = libraries[library].kernels[name];
  if (!kernel) kernels[kernel = add_object({Type::kKernel})] = {library, name, {}};
  return kernel;
}

}  // namespace

Id add_library(const void* image) {
  const Id library = add_object({Type::kLibrary});
  libraries[library].image = image_at(image);
  return library;
}

void forget_library(Id library) {
  for (const auto& [name, kernel] : libraries[library].kernels)
    state.objects.erase(kernel), kernels.erase(kernel);
  state.objects.erase(library), libraries.erase(library);
}

void add_stub(Ptr stub, Id library, const char* name) { stubs[stub] = kernel_named(library, name); }

Id kernel_of_stub(Ptr stub) {
  const auto found = stubs.find(stub);
  return found == stubs.end() ? 0 : found->second;
}

int resolve_function(Id& function) {
  if (find(function, Type::kFunction)) return 0;
  return ob_cuKernelGetFunction(&function, function);
}

}  // namespace outboard

int ob_cuModuleLoadDataEx(Id* module, Ptr image, unsigned count, int* options, Ptr* values) {
  if (!image) return kInvalidValue;
  JitOptions given;
  TRY(given.read(count, options, values));
  return load(module, image_at(image), given);
}

int ob_cuModuleLoadData(Id* module, Ptr image) {
  return ob_cuModuleLoadDataEx(module, image, 0, nullptr, nullptr);
}
int ob_cuModuleLoadFatBinary(Id* module, Ptr image) { return ob_cuModuleLoadData(module, image); }

int ob_cuModuleLoad(Id* module, const char* path) {
  std::ifstream file(path ? path : "", std::ios::binary);
  std::string image, piece(1 << 16, 0);
  while (image.size() < kMaxBytes && file.read(piece.data(), piece.size()).gcount())
    image.append(piece, 0, file.gcount());
  JitOptions none;
  return file.eof() ? load(module, image, none) : kFileNotFound;
}

int ob_cuModuleGetGlobal_v2(DevPtr* address, size_t* size, Id module, const char* name) {
  DevPtr start;
  size_t length;
  TRY(send_cuModuleGetGlobal_v2(&start, &length, module, name));
  note_global(start, length, state.objects[module].context);
  give(address, start);
  return give(size, length);
}

int ob_cuLibraryLoadData(Id* library, Ptr image, int* options, Ptr* values, unsigned count, int*,
                         Ptr*, unsigned) {
  TRY(link_status());
  if (!image) return kInvalidValue;
  JitOptions given;
  TRY(given.read(count, options, values));
  Library& made = libraries[*library = add_library(image)];
  made.image = made.copy = made.image;
  made.options = given.pairs;
  return 0;
}

int ob_cuLibraryUnload(Id library) {
  if (!find(library, Type::kLibrary)) return kInvalidHandle;
  for (const auto& [context, module] : libraries[library].modules)
    if (find(module, Type::kModule)) send_cuModuleUnload(module);
  forget_library(library);
  return 0;
}

int ob_cuLibraryGetModule(Id* module, Id library) {
  if (!find(library, Type::kLibrary)) return kInvalidHandle;
  Id& loaded = libraries[library].modules[current_context()];
  JitOptions options{libraries[library].options, {}};
  if (!find(loaded, Type::kModule)) TRY(load(&loaded, libraries[library].image, options));
  return give(module, loaded);
}

int ob_cuLibraryGetKernel(Id* kernel, Id library, const char* name) {
  if (!name || !find(library, Type::kLibrary)) return name ? kInvalidHandle : kInvalidValue;
  Id function = *kernel = kernel_named(library, name);
  return current_context() ? resolve_function(function) : 0;
}

int ob_cuLibraryGetGlobal(DevPtr* address, size_t* size, Id library, const char* name) {
  Id module;
  TRY(ob_cuLibraryGetModule(&module, library));
  return ob_cuModuleGetGlobal_v2(address, size, module, name);
}

int ob_cuKernelGetFunction(Id* function, Id kernel) {
  if (!find(kernel, Type::kKernel)) kernel = kernel_of_stub(Ptr(kernel));
  if (!find(kernel, Type::kKernel)) return kInvalidHandle;
  Kernel& found = kernels[kernel];
  Id& loaded = found.functions[current_context()];
  if (Id module; !find(loaded, Type::kFunction)) {
    TRY(ob_cuLibraryGetModule(&module, found.library));
    TRY(ob_cuModuleGetFunction(&loaded, module, found.name.c_str()));
  }
  return give(function, loaded);
}

int ob_cuLinkCreate_v2(unsigned count, int* options, Ptr* values, Id* link) {
  JitOptions given;
  TRY(given.read(count, options, values));
  TRY(send_start_link(link, given.pairs.size(), given.pairs.data()));
  linkers[*link].options = given;
  return 0;
}

int ob_cuLinkAddData_v2(Id link, int kind, Ptr data, size_t size, const char* name, unsigned count,
                        int* options, Ptr* values) {
  if (!find(link, Type::kLink)) return kInvalidHandle;
  JitOptions own;
  TRY(own.read(count, options, values));
  state.reply.clear();
  return linkers[link].options.write_logs(send_add_to_link(link, kind, name ? name : "", size, data,
                                                           own.pairs.size(), own.pairs.data()));
}

int ob_cuLinkComplete(Id link, Ptr* image, size_t* size) {
  if (!find(link, Type::kLink)) return kInvalidHandle;
  Linker& linker = linkers[link];
  state.reply.clear();
  TRY(linker.options.write_logs(send_complete_link(link)));
  linker.image = state.reply;
  give(image, linker.image.data());
  return give(size, linker.image.size());
}

int ob_cuLinkDestroy(Id link) {
  linkers.erase(link);
  return send_cuLinkDestroy(link);
}
