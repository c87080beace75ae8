/* The functions of other libraries that a program's custom kernels call. */

#ifndef OAR_CPU_IMPORTS_H
#define OAR_CPU_IMPORTS_H

#include "library.h"

/* Fills the code's table of them, if it has one. The libraries stay loaded until the process ends,
 * since they may have started threads. */
oar_device_status oar_cpu_resolve_imports(const oar_cpu_library *code, oar_device_error *error);

#endif
