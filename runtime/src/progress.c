#include "progress.h"

#include "corruption.h"

void oar_note_outcome(oar_progress *progress, oar_device_status status,
                      const oar_device_error *cause) {
  if (progress->status == OAR_OK)
    progress->status = oar_device_outcome(status, cause, &progress->cause);
}

static void finish(oar_context *context, oar_side side, oar_progress *progress) {
  const oar_model *model = context->model;
  oar_device_fault fault = {0};
  progress->status = oar_finish_queue(oar_driver_on(model, side), oar_queue_on(context, side),
                                      progress->status, &fault, &progress->cause);
  if (progress->status != OAR_OK || fault.code == 0)
    return;
  progress->status = oar_explain_fault(&model->plan, fault, &progress->cause);
  if (oar_is_corruption(progress->status))
    oar_place_corruption(context, progress);
}

void oar_synchronize(oar_context *context, oar_progress *progress) {
  finish(context, context->turn, progress);
  context->turn = OAR_ON_DEVICE;
}
