#include "ranks/agreement.h"

#include <inttypes.h>

#include "corruption.h"
#include "error.h"
#include "ranks/waiting.h"

static const struct {
  const char *activity;
  const char *awaited;
  /* What differs if the fingerprints do. */
  const char *difference;
} TOPICS[] = {
    [OAR_LOADING] = {"loading a model", "the other ranks to load the model",
                     "load different artifacts"},
    [OAR_STARTING_A_CALL] = {"calling a model", "the other ranks to call the model",
                             "call different models, or give inputs of different sizes"},
    [OAR_ENDING_A_CALL] = {"ending a call", "the other ranks to end the call", ""},
    [OAR_STARTING_A_TEXT] = {"starting to generate", "the other ranks to start generating",
                             "generate from different models, prompts or options"},
    [OAR_CHOOSING_TOKENS] = {"generating", "the other ranks to choose a token",
                             "chose different tokens"},
    [OAR_SHARING_A_NUMBER] = {"in a command", "the other ranks to go on with the command", ""},
    [OAR_LEAVING] = {"leaving", "the other ranks to leave", ""},
};

static oar_status share_failure(oar_job *job, int32_t culprit, oar_error *error) {
  /* MPI may still write to it after a time-out. */
  static oar_error cause;
  const oar_vote *votes = job->votes, *own = &votes[job->all.position];
  if (culprit == job->all.position)
    cause = *error;
  OAR_TRY(oar_broadcast(job, &job->all, culprit, &cause, sizeof cause, "the cause of a failure",
                        error));
  /* It names its rank, and all must recover from it in the same way. */
  if (oar_is_corruption(votes[culprit].status))
    return oar_fail(error, votes[culprit].status, "%s", cause.message);
  bool is_general = own->step == votes[culprit].step;
  for (int32_t rank = 0; rank < job->all.size; ++rank)
    is_general &= votes[rank].status != OAR_OK;
  if (is_general)
    return own->status;
  return oar_fail(error, votes[culprit].status, "rank %" PRId32 ": %s", culprit, cause.message);
}

static oar_status check_unanimous(const oar_job *job, oar_error *error) {
  const oar_vote *votes = job->votes;
  for (int32_t rank = 1; rank < job->all.size; ++rank) {
    if (votes[rank].topic != votes[0].topic)
      return oar_fail(error, OAR_INVALID_ARGUMENT,
                      "rank 0 is %s while rank %" PRId32
                      " is %s; every rank must make the same calls in the same order",
                      TOPICS[votes[0].topic].activity, rank, TOPICS[votes[rank].topic].activity);
    if (votes[rank].fingerprint != votes[0].fingerprint)
      return oar_fail(error, OAR_INVALID_ARGUMENT, "ranks 0 and %" PRId32 " %s", rank,
                      TOPICS[votes[0].topic].difference);
  }
  return OAR_OK;
}

oar_status oar_agree(oar_job *job, oar_vote *vote, oar_error *error) {
  ++job->agreements;
  if (job->is_broken)
    return oar_break_on_failure(job, OAR_JOB_FAILED, error);
  oar_vote *votes = job->votes, *own = &votes[job->all.size];
  *own = *vote;
  OAR_TRY(oar_gather_from_all(job, own, votes, sizeof *own, TOPICS[vote->topic].awaited, error));
  int32_t culprit = -1;
  for (int32_t rank = 0; rank < job->all.size; ++rank) {
    vote->wants_to_stop |= votes[rank].wants_to_stop;
    vote->highest = votes[rank].number > vote->highest ? votes[rank].number : vote->highest;
    if (votes[rank].status != OAR_OK && (culprit < 0 || votes[rank].step < votes[culprit].step))
      culprit = rank;
  }
  vote->number = votes[0].number;
  return culprit >= 0 ? share_failure(job, culprit, error) : check_unanimous(job, error);
}

bool oar_agree_to_leave(oar_job *job) {
  for (bool all_leave = false; !all_leave;) {
    oar_vote vote = {.topic = OAR_LEAVING, .status = OAR_JOB_FAILED, .step = INT64_MAX};
    oar_error cause = job->farewell;
    oar_agree(job, &vote, &cause);
    if (job->is_broken)
      return false;
    all_leave = true;
    for (int32_t rank = 0; rank < job->all.size; ++rank)
      all_leave &= job->votes[rank].topic == OAR_LEAVING;
  }
  return true;
}
