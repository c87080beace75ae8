#include "memory.h"

#include <stdlib.h>
#include <string.h>

#include "failure.h"

/* As a GPU's allocations are aligned. */
enum { ALIGNMENT = 256 };

/* Before each allocation lies the length of its prefix that has been written or poisoned. */
static size_t *defined_bytes(void *memory) { return (size_t *)((char *)memory - ALIGNMENT); }

oar_device_status oar_simt_allocate(oar_device *device, size_t size, void **memory,
                                    oar_device_error *error) {
  (void)device;
  void *start;
  if (size > SIZE_MAX - ALIGNMENT || posix_memalign(&start, ALIGNMENT, ALIGNMENT + size) != 0)
    return oar_device_fail_to_allocate(error, size);
  *memory = (char *)start + ALIGNMENT;
  *defined_bytes(*memory) = 0;
  return OAR_DEVICE_OK;
}

void oar_simt_deallocate(oar_device *device, void *memory) {
  (void)device;
  if (memory)
    free(defined_bytes(memory));
}

static void *define(const oar_device_buffer *buffer, size_t poison_end) {
  char *memory = buffer->memory;
  size_t *defined = defined_bytes(memory);
  if (*defined < poison_end)
    memset(memory + *defined, 0xFF, poison_end - *defined);
  /* Queues share only weights, which are wholly defined and so are not written here. */
  if (*defined < buffer->offset + buffer->size)
    *defined = buffer->offset + buffer->size;
  return memory + buffer->offset;
}

void *oar_simt_use(const oar_device_buffer *buffer) {
  return define(buffer, buffer->offset + buffer->size);
}

void *oar_simt_overwrite(const oar_device_buffer *buffer) { return define(buffer, buffer->offset); }
