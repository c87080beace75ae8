/* The keys and values of a text's tokens, in the device's memory.
 *
 * Each cache is [tokens, batch, width], so a longer one starts with the bytes of a shorter. */

#ifndef OAR_GENERATION_CACHE_H
#define OAR_GENERATION_CACHE_H

#include "context.h"

/* The step's input number `input`, for this many tokens. It has no data. */
oar_tensor oar_cache_tensor(const oar_entry_point *step, size_t input, int64_t tokens,
                            int64_t batch);

/* Makes room for `tokens` in each cache of the step's frame, keeping the first `past`. */
oar_status oar_grow_caches(oar_context *context, oar_frame *frame, int64_t batch, int64_t past,
                           int64_t tokens, oar_error *error);

#endif
