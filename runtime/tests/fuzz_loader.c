/* What `make fuzz` does with each input. Code is never loaded, since an artifact's is trusted. */

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include "oarlock_gpu.h"

#include "cpu/processor.h"
#include "extremes.h"
#include "fuzzing.h"
#include "whole_elf.h"

void *__real_mmap(void *address, size_t size, int protection, int flags, int file, off_t offset);
int __real_munmap(void *address, size_t size);

static int input_file = -1;

/* By itself, ASan would allow a read between the end of a mapped file and that of its page. */
void *__wrap_mmap(void *address, size_t size, int protection, int flags, int file, off_t offset) {
  if (file < 0)
    return __real_mmap(address, size, protection, flags, file, offset);
  size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char *mapping = __real_mmap(address, size + page, protection, flags, file, offset);
  CHECK(mapping != MAP_FAILED);
  ASAN_POISON_MEMORY_REGION(mapping + size, page);
  return mapping;
}

int __wrap_munmap(void *address, size_t size) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE);
  ASAN_UNPOISON_MEMORY_REGION(address, size + page);
  return __real_munmap(address, size + page);
}

/* A copy, so that ASan sees a read past the code. */
static void read_code(oar_device_code code) {
  static volatile bool is_whole;
  oar_device_error cause;
  oar_gpu_image image = {0};
  void *copy = malloc(code.size);
  code.data = memcpy(copy, code.data, code.size);
  oar_cpu_check_processor(&code, &cause);
  is_whole = oar_is_whole_elf(code.data, code.size);
  if (oar_gpu_read_image(&code, &image, &cause) == OAR_DEVICE_OK)
    is_whole |= oar_is_whole_elf(image.module, image.module_size);
  oar_gpu_free_image(&image);
  free(copy);
}

static void use(const oar_plan *plan) {
  const oar_fallback *fallback = &plan->fallback;
  read_code((oar_device_code){.architecture = plan->architecture,
                              .features = plan->features,
                              .feature_count = plan->feature_count,
                              .data = plan->artifact.code.data,
                              .size = plan->artifact.code.size,
                              .symbols = plan->kernels,
                              .symbol_count = fallback->first_kernel});
  if (fallback->is_present)
    read_code((oar_device_code){.architecture = fallback->architecture,
                                .features = fallback->features,
                                .feature_count = fallback->feature_count,
                                .data = fallback->code.data,
                                .size = fallback->code.size});
  for (size_t i = 0; i < plan->entry_point_count; ++i)
    bind_extremes(plan, &plan->entry_points[i]);
}

static oar_status read_as_last_rank(const char *path, oar_plan *plan, oar_error *cause) {
  oar_status status = oar_artifact_open(path, &plan->artifact, cause);
  if (status == OAR_OK)
    status = oar_plan_read(plan, oar_rank_count(&plan->artifact.mesh) - 1, cause);
  if (status == OAR_OK)
    use(plan);
  return status;
}

oar_status read_without_running(const uint8_t *data, size_t size, oar_error *cause) {
  if (input_file < 0)
    input_file = memfd_create("artifact", 0);
  CHECK(pwrite(input_file, data, size, 0) == (ssize_t)size);
  CHECK(ftruncate(input_file, (off_t)size) == 0);
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", input_file);

  oar_plan own = {0}, inspected = {0};
  oar_status status = read_as_last_rank(path, &own, cause);
  if (own.artifact.mesh.axis_count > 0)
    oar_plan_open(path, &inspected, &error);
  oar_plan_close(&inspected);
  oar_plan_close(&own);
  return status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  read_without_running(data, size, &error);
  return 0;
}
