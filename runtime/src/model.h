#ifndef OAR_MODEL_H
#define OAR_MODEL_H

#include "driver.h"
#include "plan.h"
#include "ranks/membership.h"

struct oar_model {
  oar_plan plan;
  oar_driver driver;
  oar_device_program *program;
  /* With no capacity where the device reads the file's mapping in place. */
  oar_block *weights;
  oar_membership ranks;
};

#endif
