/* Puts a model's weights on its device. */

#ifndef OAR_WEIGHTS_PLACEMENT_H
#define OAR_WEIGHTS_PLACEMENT_H

#include "model.h"

/* Refuses a checkpoint that does not fit, and the lack of one where the artifact needs it, without
 * opening a device. `path` may be NULL. `checkpoint` starts zeroed, and must be closed. */
oar_status oar_open_weights(const oar_plan *plan, const char *path, oar_checkpoint *checkpoint,
                            oar_error *error);

/* Fills `model->weights` from the checkpoint, or if that is NULL from the artifact. */
oar_status oar_place_weights(oar_model *model, const oar_checkpoint *checkpoint, oar_error *error);

#endif
