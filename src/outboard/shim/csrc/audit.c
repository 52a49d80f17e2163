/* The loader's hook: it turns CUDA's sonames into our files, and can log what is loaded. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

unsigned la_version(unsigned version) { return version < LAV_CURRENT ? version : LAV_CURRENT; }

static const char* base_of(const char* path) {
  return strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
}

/* A path counts too, since PyTorch opens its wheels' libraries by theirs. */
char* la_objsearch(const char* name, uintptr_t* cookie, unsigned flag) {
  static char ours[PATH_MAX], real[PATH_MAX];
  const char *folder = getenv("OUTBOARD_SHIM"), *base = base_of(name);
  if (flag != LA_SER_ORIG || !folder || strncmp(base, "libcu", 5)) return (char*)name;
  if (base != name && !realpath(name, real)) return (char*)name;
  if (base != name && !strncmp(base_of(real), "libcu", 5)) base = base_of(real);
  if (!strncmp(base, "libcuda.so", 10))
    base = "libcuda.so.1"; /* Its file has the driver's version. */
  const char* version = strstr(base, ".so.");
  const int size = version ? version + 4 - base + strcspn(version + 4, ".") : strlen(base);
  snprintf(ours, sizeof ours, "%s/%.*s", folder, size, base);
  return access(ours, R_OK) ? (char*)name : ours;
}

unsigned la_objopen(struct link_map* map, Lmid_t space, uintptr_t* cookie) {
  const char* log = getenv("OUTBOARD_SHIM_LOG");
  const int file = log ? open(log, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
  char path[PATH_MAX];
  if (file < 0) return 0;
  if (realpath(*map->l_name ? map->l_name : "/proc/self/exe", path)) dprintf(file, "%s\n", path);
  close(file);
  return 0;
}
