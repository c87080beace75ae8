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
  /* In a profiled call, each step's latest duration, or -1, and the sum of those before it. */
  double *seconds;
  double *earlier_seconds;
  /* For each step that is a test, the byte that it last read. */
  unsigned char *truths;
} oar_frame;

struct oar_context {
  const oar_model *model;
  oar_device_queue *queue;
  /* NULL unless something falls back or is offloaded. */
  oar_device_queue *host_queue;
  /* The side that has had the steps since the last synchronization. */
  oar_side turn;
  oar_block arenas[OAR_SIDE_COUNT];
  oar_block *states;
  oar_frame *frames;
  /* Those that have succeeded. */
  uint64_t calls;
  /* That of the last call. */
  size_t variant;
  /* What generation keeps on the host. */
  oar_block text;
  /* By ticket. */
  struct oar_flight *flights;
  /* The queue holds a collective of the device's own, which may not have finished. */
  bool awaits_other_devices;
};

static inline oar_device_queue *oar_queue_on(const oar_context *context, oar_side side) {
  return side == OAR_ON_HOST ? context->host_queue : context->queue;
}

#endif
