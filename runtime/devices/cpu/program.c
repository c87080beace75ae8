#include "program.h"

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "error.h"
#include "processor.h"

static bool lies_within(uint64_t offset, uint64_t size, size_t limit) {
  return offset <= limit && size <= limit - offset;
}

/* dlopen maps segments without looking at the file's size, and dies of SIGBUS past its end. */
static bool is_whole_elf(const unsigned char *data, size_t size) {
  Elf64_Ehdr header;
  if (size < sizeof header || memcmp(data, ELFMAG, SELFMAG) != 0)
    return false;
  memcpy(&header, data, sizeof header);
  if (!lies_within(header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr), size))
    return false;
  for (size_t i = 0; i < header.e_phnum; ++i) {
    Elf64_Phdr segment;
    memcpy(&segment, data + header.e_phoff + i * sizeof segment, sizeof segment);
    if (segment.p_filesz > 0 && !lies_within(segment.p_offset, segment.p_filesz, size))
      return false;
  }
  return true;
}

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

static oar_device_status link_kernels(const oar_device_code *code, oar_device_program *program,
                                      oar_device_error *error) {
  if (!is_whole_elf(code->data, code->size))
    return oar_cpu_fail(error, OAR_DEVICE_FAILED, "the code is not a whole ELF shared object");
  char path[64];
  program->file = memfd_create("oarlock-kernels", MFD_CLOEXEC);
  if (program->file < 0 || !write_all(program->file, code->data, code->size) ||
      !find_fresh_path(&program->file, path, sizeof path))
    return oar_cpu_fail(error, OAR_DEVICE_FAILED,
                        "the code cannot be loaded through memfd_create and /proc: %s",
                        strerror(errno));
  program->library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!program->library)
    return oar_cpu_fail(error, OAR_DEVICE_FAILED, "the code cannot be loaded: %s", dlerror());
  for (size_t i = 0; i < code->symbol_count; ++i) {
    program->kernels[i] = (oar_cpu_kernel *)dlsym(program->library, code->symbols[i]);
    if (!program->kernels[i])
      return oar_cpu_fail(error, OAR_DEVICE_FAILED, "the code lacks the kernel '%s'",
                          code->symbols[i]);
  }
  return OAR_DEVICE_OK;
}

oar_device_status oar_cpu_load_program(oar_device *device, const oar_device_code *code,
                                       oar_device_program **program, oar_device_error *error) {
  oar_device_status status = oar_cpu_check_processor(code, error);
  if (status != OAR_DEVICE_OK)
    return status;
  size_t size = sizeof **program + code->symbol_count * sizeof(oar_cpu_kernel *);
  *program = calloc(1, size);
  if (!*program)
    return oar_cpu_fail_to_allocate(error, size);
  (*program)->file = -1;
  /* A plan of nothing but copies needs no code. */
  if (code->symbol_count > 0)
    status = link_kernels(code, *program, error);
  if (status != OAR_DEVICE_OK)
    oar_cpu_unload_program(device, *program);
  return status;
}

void oar_cpu_unload_program(oar_device *device, oar_device_program *program) {
  (void)device;
  if (program->library)
    dlclose(program->library);
  if (program->file >= 0)
    close(program->file);
  free(program);
}
