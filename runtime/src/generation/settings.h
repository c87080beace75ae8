/* The section "generation": whether a model generates, how far, and what ends a text. */

#ifndef OAR_GENERATION_SETTINGS_H
#define OAR_GENERATION_SETTINGS_H

#include "oarlock.h"

/* The inputs of the entry point "step". The caches come last. */
enum {
  OAR_STEP_TOKENS,
  OAR_STEP_MASK,
  OAR_STEP_POSITIONS,
  OAR_STEP_PAST_MASK,
  OAR_STEP_FIRST_CACHE,
};

typedef struct oar_generation_settings {
  /* NULL if the model cannot generate, and then `obstacle` says why. */
  const oar_entry_point *step;
  const char *obstacle;
  int64_t max_length;
  /* Negative if the model has none. */
  int64_t pad_token;
  int64_t *end_tokens;
  size_t end_token_count;
} oar_generation_settings;

struct oar_plan;

/* Fills `plan->generation`, once the entry points have been read. */
oar_status oar_read_generation_settings(struct oar_plan *plan, oar_error *error);

bool oar_is_end_token(const oar_generation_settings *settings, int64_t token);

#endif
