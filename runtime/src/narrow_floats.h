/* Conversions between float32 and the floats that are narrower. */

#ifndef OAR_NARROW_FLOATS_H
#define OAR_NARROW_FLOATS_H

#include "oarlock.h"

void oar_widen(oar_dtype dtype, const void *narrow, size_t count, float *wide);

/* To the nearest, and on a tie to even. What is too large becomes infinite, or NaN if the dtype has
 * no infinity, or its largest value if it has neither. */
void oar_narrow(oar_dtype dtype, const float *wide, size_t count, void *narrow);

#endif
