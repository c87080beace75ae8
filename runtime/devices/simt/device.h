#ifndef OAR_SIMT_DEVICE_H
#define OAR_SIMT_DEVICE_H

#include "oarlock_device.h"

extern const oar_device_api oar_simt_device;

#endif
