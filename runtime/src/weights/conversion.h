/* Reads a checkpoint's elements in the dtype that the model has. */

#ifndef OAR_WEIGHTS_CONVERSION_H
#define OAR_WEIGHTS_CONVERSION_H

#include "weights/checkpoint.h"

/* float32, bfloat16 and float16 stand for one another. Any other dtype stands only for itself. */
bool oar_can_convert(oar_dtype stored, oar_dtype wanted);

/* Reads `count` elements from the element `start`, rounding to the nearest and on a tie to even.
 * It fails if a finite one becomes infinite. `destination` is aligned to its elements. */
oar_status oar_read_elements(const oar_stored_tensor *tensor, size_t start, size_t count,
                             oar_dtype dtype, void *destination, oar_error *error);

#endif
