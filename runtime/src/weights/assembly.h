/* Puts a parameter together from the pieces that a checkpoint holds. */

#ifndef OAR_WEIGHTS_ASSEMBLY_H
#define OAR_WEIGHTS_ASSEMBLY_H

#include "weights/recipe.h"

/* `form` is what oar_find_form gave. `destination` is host memory of the parameter's size. */
oar_status oar_assemble(const oar_checkpoint *checkpoint, const oar_parameter *parameter,
                        const oar_form *form, void *destination, oar_error *error);

#endif
