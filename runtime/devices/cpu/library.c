#include "library.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "failure.h"
#include "whole_elf.h"

static bool write_all(int file, const unsigned char *data, size_t size) {
  while (size > 0) {
    ssize_t written = write(file, data, size);
    if (written < 0 && errno == EINTR)
      continue;
    if (written < 0)
      return false;
    data += written;
    size -= (size_t)written;
  }
  return true;
}

/* Finds a path to the file that dlopen has not seen. It knows libraries by path, and one loaded
 * through a descriptor that has since been closed may still hold that descriptor's. */
static bool find_fresh_path(int *file, char *path, size_t capacity) {
  /* To a debugger, /proc/self would be the debugger. */
  char process[32] = "";
  if (readlink("/proc/self", process, sizeof process - 1) < 0)
    return false;
  for (;;) {
    snprintf(path, capacity, "/proc/%s/fd/%d", process, *file);
    void *earlier = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!earlier)
      return true;
    dlclose(earlier);
    int higher = fcntl(*file, F_DUPFD_CLOEXEC, *file + 1);
    if (higher < 0)
      return false;
    close(*file);
    *file = higher;
  }
}

oar_device_status oar_cpu_open_library(const void *data, size_t size, oar_cpu_library *library,
                                       oar_device_error *error) {
  if (!oar_is_whole_elf(data, size))
    return oar_device_fail(error, OAR_DEVICE_FAILED, "the code is not a whole ELF shared object");
  char path[64];
  int file = memfd_create("oarlock-kernels", MFD_CLOEXEC);
  if (file < 0 || !write_all(file, data, size) || !find_fresh_path(&file, path, sizeof path))
    oar_device_fail(error, OAR_DEVICE_FAILED,
                    "the code cannot be loaded through memfd_create and /proc: %s",
                    strerror(errno));
  else if (!(library->handle = dlopen(path, RTLD_NOW | RTLD_LOCAL)))
    oar_device_fail(error, OAR_DEVICE_FAILED, "the code cannot be loaded: %s", dlerror());
  library->file = file;
  if (!library->handle && file >= 0)
    close(file);
  return library->handle ? OAR_DEVICE_OK : OAR_DEVICE_FAILED;
}

oar_device_status oar_cpu_find_kernel(const oar_cpu_library *library, const char *symbol,
                                      void **kernel, oar_device_error *error) {
  *kernel = dlsym(library->handle, symbol);
  if (!*kernel)
    return oar_device_fail(error, OAR_DEVICE_FAILED, "the code lacks the kernel '%s'", symbol);
  return OAR_DEVICE_OK;
}

void oar_cpu_close_library(oar_cpu_library *library) {
  if (!library->handle)
    return;
  dlclose(library->handle);
  close(library->file);
}
