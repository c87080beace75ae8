/* The keys and values of a text's tokens, in the device's memory.
 *
 * Each cache has the tokens on its first axis, so a longer one starts with the bytes of a shorter.
 */

#ifndef OAR_GENERATION_CACHE_H
#define OAR_GENERATION_CACHE_H

#include "context.h"

/* Sets the caches' dtypes and shapes among the step's `inputs`, whose others are those of a call
 * that starts with `tokens`. Only the first size of each then changes. They have no data. */
oar_status oar_shape_caches(const oar_plan *plan, oar_frame *frame, int64_t tokens,
                            oar_tensor *inputs, oar_error *error);

/* Makes room for `tokens` in each cache of the step's frame, keeping the first `past`. */
oar_status oar_grow_caches(oar_context *context, oar_frame *frame, const oar_tensor *inputs,
                           int64_t past, int64_t tokens, oar_error *error);

#endif
