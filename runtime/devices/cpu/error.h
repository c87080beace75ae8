#ifndef OAR_CPU_ERROR_H
#define OAR_CPU_ERROR_H

#include <stdarg.h>
#include <stdio.h>

#include "oarlock_device.h"

/* Writes the message and returns `status`. */
__attribute__((format(printf, 3, 4))) static inline oar_device_status
oar_cpu_fail(oar_device_error *error, oar_device_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error->message, sizeof error->message, format, arguments);
  va_end(arguments);
  return status;
}

static inline oar_device_status oar_cpu_fail_to_allocate(oar_device_error *error, size_t size) {
  return oar_cpu_fail(error, OAR_DEVICE_OUT_OF_MEMORY, "out of memory: cannot allocate %zu bytes",
                      size);
}

#endif
