#include "error.h"

#include <stdarg.h>
#include <stdio.h>

oar_status oar_fail(oar_error *error, oar_status status, const char *format, ...) {
  if (error) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
  }
  return status;
}

oar_status oar_fail_to_allocate(oar_error *error) {
  return oar_fail(error, OAR_OUT_OF_MEMORY, "out of memory");
}
