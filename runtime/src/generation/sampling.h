/* Chooses the next token from a row of logits. */

#ifndef OAR_GENERATION_SAMPLING_H
#define OAR_GENERATION_SAMPLING_H

#include "oarlock.h"

typedef struct oar_candidate {
  float logit;
  int32_t token;
} oar_candidate;

/* A number in [0, 1) that depends on nothing else, so neither does a row on its batch's others. */
double oar_draw(uint64_t seed, uint64_t row, uint64_t step);

/* Returns -1 if the logits give no distribution: one is NaN, or the largest is infinite. `room`
 * holds `count` candidates. */
int32_t oar_choose_token(const oar_generation *request, const float *logits, int32_t count,
                         double draw, oar_candidate *room);

#endif
