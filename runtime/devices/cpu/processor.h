#ifndef OAR_CPU_PROCESSOR_H
#define OAR_CPU_PROCESSOR_H

#include "oarlock_device.h"

/* Refuses code for another architecture, or for instructions that this processor lacks. */
oar_device_status oar_cpu_check_processor(const oar_device_code *code, oar_device_error *error);

#endif
