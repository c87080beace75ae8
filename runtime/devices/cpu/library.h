/* An ELF shared object, loaded from memory. */

#ifndef OAR_CPU_LIBRARY_H
#define OAR_CPU_LIBRARY_H

#include "oarlock_device.h"

/* Starts zeroed, and may be closed whether or not it was opened. */
typedef struct oar_cpu_library {
  void *handle;
  /* Stays open so that debuggers and profilers can read the symbols. */
  int file;
} oar_cpu_library;

oar_device_status oar_cpu_open_library(const void *data, size_t size, oar_cpu_library *library,
                                       oar_device_error *error);

oar_device_status oar_cpu_find_kernel(const oar_cpu_library *library, const char *symbol,
                                      void **kernel, oar_device_error *error);

void oar_cpu_close_library(oar_cpu_library *library);

#endif
