#ifndef OAR_CUDA_DEVICE_H
#define OAR_CUDA_DEVICE_H

#include "oarlock_device.h"

extern const oar_device_api oar_cuda_device;

#endif
