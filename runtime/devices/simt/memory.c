#include "memory.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "failure.h"

/* As a GPU's allocations are aligned. */
enum { ALIGNMENT = 256 };

static const char CAPACITY[] = "OARLOCK_SIMT_MEMORY";

static atomic_size_t bytes_in_use;

/* It lies before each allocation. */
typedef struct header {
  size_t size;
  /* The length of the prefix that has been written or poisoned. */
  size_t defined_bytes;
} header;

static header *header_of(void *memory) { return (header *)((char *)memory - ALIGNMENT); }

static oar_device_status read_capacity(size_t *bytes, oar_device_error *error) {
  const char *text = getenv(CAPACITY);
  *bytes = SIZE_MAX / 2;
  if (!text || !*text)
    return OAR_DEVICE_OK;
  errno = 0;
  *bytes = (size_t)strtoll(text, NULL, 10);
  if (errno != 0 || text[strspn(text, "0123456789")] != 0)
    return oar_device_fail(error, OAR_DEVICE_FAILED, "%s must be a number of bytes, not '%.100s'",
                           CAPACITY, text);
  return OAR_DEVICE_OK;
}

oar_device_status oar_simt_free_bytes(oar_device *device, size_t *bytes, oar_device_error *error) {
  (void)device;
  size_t capacity, used = atomic_load(&bytes_in_use);
  OAR_DEVICE_TRY(read_capacity(&capacity, error));
  *bytes = capacity > used ? capacity - used : 0;
  return OAR_DEVICE_OK;
}

static oar_device_status take(size_t size, oar_device_error *error) {
  size_t capacity, used = atomic_load(&bytes_in_use);
  OAR_DEVICE_TRY(read_capacity(&capacity, error));
  do {
    if (used > capacity || size > capacity - used)
      return oar_device_fail(error, OAR_DEVICE_OUT_OF_MEMORY,
                             "out of memory: cannot allocate %zu bytes on simt, which has %zu in "
                             "use of %zu",
                             size, used, capacity);
  } while (!atomic_compare_exchange_weak(&bytes_in_use, &used, used + size));
  return OAR_DEVICE_OK;
}

oar_device_status oar_simt_allocate(oar_device *device, size_t size, void **memory,
                                    oar_device_error *error) {
  (void)device;
  OAR_DEVICE_TRY(take(size, error));
  void *start;
  if (posix_memalign(&start, ALIGNMENT, ALIGNMENT + size) != 0) {
    atomic_fetch_sub(&bytes_in_use, size);
    return oar_device_fail_to_allocate(error, size);
  }
  *memory = (char *)start + ALIGNMENT;
  *header_of(*memory) = (header){.size = size};
  return OAR_DEVICE_OK;
}

void oar_simt_deallocate(oar_device *device, void *memory) {
  (void)device;
  if (!memory)
    return;
  atomic_fetch_sub(&bytes_in_use, header_of(memory)->size);
  free(header_of(memory));
}

static void *define(const oar_device_buffer *buffer, size_t poison_end) {
  char *memory = buffer->memory;
  size_t *defined = &header_of(memory)->defined_bytes;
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
