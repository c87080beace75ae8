#ifndef OAR_CONTEXT_H
#define OAR_CONTEXT_H

#include "arguments.h"
#include "binding.h"
#include "model.h"

/* What a context keeps for one entry point. */
typedef struct oar_frame {
  const oar_entry_point *entry;
  oar_binding binding;
  oar_arguments arguments;
  /* Room for the operands of any one step. */
  oar_device_buffer *buffers;
  int64_t *scalars;
  /* Each step's duration, in a profiled call. */
  double *seconds;
} oar_frame;

struct oar_context {
  const oar_model *model;
  oar_device_queue *queue;
  oar_block arena;
  oar_block *states;
  oar_frame *frames;
  /* What generation keeps on the host. */
  oar_block text;
  /* By ticket. */
  struct oar_flight *flights;
  /* The queue holds a collective of the device's own, which may not have finished. */
  bool awaits_other_devices;
};

#endif
