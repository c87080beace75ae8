#ifndef OAR_CPU_DEVICE_H
#define OAR_CPU_DEVICE_H

#include "oarlock_device.h"

extern const oar_device_api oar_cpu_device;

#endif
