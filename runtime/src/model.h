#ifndef OAR_MODEL_H
#define OAR_MODEL_H

#include "driver.h"
#include "plan.h"
#include "ranks/membership.h"

struct oar_model {
  oar_plan plan;
  oar_driver driver;
  /* The cpu device, open only if something falls back or is offloaded. */
  oar_driver host_driver;
  /* By side, as is the next. */
  oar_device_program *programs[OAR_SIDE_COUNT];
  /* With no capacity where the device reads the file's mapping in place. */
  oar_block *weights[OAR_SIDE_COUNT];
  /* By weight, on the host: the start of a state that binding a checkpoint has computed. */
  oar_block *starts;
  /* Stays open if there is state, which each new context reads from it. */
  oar_checkpoint checkpoint;
  bool has_checkpoint;
  oar_membership ranks;
};

static inline const oar_driver *oar_driver_on(const oar_model *model, oar_side side) {
  return side == OAR_ON_HOST ? &model->host_driver : &model->driver;
}

/* The sides that the model uses are those below this. */
static inline oar_side oar_side_count(const oar_model *model) {
  return model->plan.fallback.uses_host ? OAR_SIDE_COUNT : OAR_ON_HOST;
}

#endif
