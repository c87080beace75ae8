/* Finds each parameter in a checkpoint, or says all that is wrong with the checkpoint. */

#ifndef OAR_WEIGHTS_MATCHING_H
#define OAR_WEIGHTS_MATCHING_H

#include "weights/recipe.h"

/* Opens the checkpoint at `path`, and succeeds if it has every parameter that is not optional.
 * `checkpoint` starts zeroed, and must be closed whatever the status. */
oar_status oar_open_matching(const char *path, const oar_parameters *parameters,
                             oar_checkpoint *checkpoint, oar_error *error);

/* The first of the parameter's forms that the checkpoint has whole, or NULL. */
const oar_form *oar_find_form(const oar_checkpoint *checkpoint, const oar_parameter *parameter);

/* NULL if the checkpoint has none of the piece's names. */
const oar_stored_tensor *oar_find_piece(const oar_checkpoint *checkpoint, const oar_piece *piece);

#endif
