#ifndef OAR_DEVICE_LIST_H
#define OAR_DEVICE_LIST_H

#include <stdlib.h>
#include <string.h>

#include "failure.h"

/* Makes room for `needed` items in a list that only grows. `items` is the address of the list's
 * pointer. New items are zeroed. */
static inline oar_device_status oar_device_reserve(void *items, size_t *capacity, size_t needed,
                                                   size_t item_size, oar_device_error *error) {
  if (needed <= *capacity)
    return OAR_DEVICE_OK;
  char *grown;
  memcpy(&grown, items, sizeof grown);
  grown = realloc(grown, 2 * needed * item_size);
  if (!grown)
    return oar_device_fail_to_allocate(error, 2 * needed * item_size);
  memset(grown + *capacity * item_size, 0, (2 * needed - *capacity) * item_size);
  memcpy(items, &grown, sizeof grown);
  *capacity = 2 * needed;
  return OAR_DEVICE_OK;
}

#endif
