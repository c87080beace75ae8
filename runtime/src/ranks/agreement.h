/* Keeps the ranks in step: they go on together, or fail together for one reason. */

#ifndef OAR_RANKS_AGREEMENT_H
#define OAR_RANKS_AGREEMENT_H

#include "ranks/job.h"

typedef enum oar_topic {
  OAR_LOADING,
  OAR_STARTING_A_CALL,
  OAR_ENDING_A_CALL,
  OAR_STARTING_A_TEXT,
  OAR_CHOOSING_TOKENS,
  OAR_SHARING_A_NUMBER,
  OAR_LEAVING,
} oar_topic;

typedef struct oar_vote {
  oar_topic topic;
  oar_status status;
  /* Of several failures the one at the earliest step counts, since it may have caused the rest. */
  int64_t step;
  /* Must be the same on every rank. */
  uint64_t fingerprint;
  /* Afterwards, rank 0's. */
  uint64_t number;
  /* Afterwards, the highest of the ranks' numbers. */
  uint64_t highest;
  /* Afterwards, whether any rank had set it. */
  bool wants_to_stop;
} oar_vote;

/* Every rank must call it. `error` is not NULL, and explains `vote->status` if that is a failure.
 */
oar_status oar_agree(oar_job *job, oar_vote *vote, oar_error *error);

/* Fails the others' calls until they leave too. False if the job is broken. */
bool oar_agree_to_leave(oar_job *job);

#endif
