/* How the built-in devices fail. */

#ifndef OAR_DEVICE_FAILURE_H
#define OAR_DEVICE_FAILURE_H

#include <stdarg.h>
#include <stdio.h>

#include "oarlock_device.h"

#define OAR_DEVICE_TRY(call)                                                                       \
  do {                                                                                             \
    oar_device_status tried_ = (call);                                                             \
    if (tried_ != OAR_DEVICE_OK)                                                                   \
      return tried_;                                                                               \
  } while (0)

/* Writes the message and returns `status`. */
__attribute__((format(printf, 3, 4))) static inline oar_device_status
oar_device_fail(oar_device_error *error, oar_device_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error->message, sizeof error->message, format, arguments);
  va_end(arguments);
  return status;
}

static inline oar_device_status oar_device_fail_to_allocate(oar_device_error *error, size_t size) {
  return oar_device_fail(error, OAR_DEVICE_OUT_OF_MEMORY,
                         "out of memory: cannot allocate %zu bytes", size);
}

#endif
