/* Memory in which a byte that nothing has written reads as 0xFF: a NaN, or the integer -1.
 *
 * Bytes are poisoned when first used, so those that an upload fills are touched only once. */

#ifndef OAR_SIMT_MEMORY_H
#define OAR_SIMT_MEMORY_H

#include "oarlock_device.h"

/* OARLOCK_SIMT_MEMORY may give the bytes that all of the process's allocations can take. */
oar_device_status oar_simt_free_bytes(oar_device *device, size_t *bytes, oar_device_error *error);

oar_device_status oar_simt_allocate(oar_device *device, size_t size, void **memory,
                                    oar_device_error *error);

/* Accepts NULL. */
void oar_simt_deallocate(oar_device *device, void *memory);

/* The address of a buffer that is not empty, for any use. */
void *oar_simt_use(const oar_device_buffer *buffer);

/* The same, for a caller that writes all of it at once. */
void *oar_simt_overwrite(const oar_device_buffer *buffer);

#endif
