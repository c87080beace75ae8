/* A late rank may only be waiting for another, so a time-out alone does not tell whose fault it
 * is. The rank that gives up therefore calls the roll: it sends its reason to all, and each rank
 * that is waiting does the same. Those that stay silent are dead, stopped or busy. */

#include "ranks/waiting.h"

#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#include "cpu/clock.h"
#include "error.h"

enum {
  /* A rank lets other runnable threads have its core after this long, and sleeps after this long.
   * If ranks outnumber cores, it yields at once and sleeps sooner. */
  YIELD_NS = 500 * 1000,
  PATIENCE_NS = 5 * 1000 * 1000,
  CROWDED_PATIENCE_NS = 200 * 1000,
  /* MPI may move only a few kilobytes in each poll, so a rank stays awake this much longer for each
   * byte that travels. */
  AWAKE_NS_PER_BYTE = 20,
  /* A nap is this part of the time waited, so it never adds much. */
  NAP_DIVISOR = 64,
  LONGEST_NAP_NS = 1000 * 1000,
  ROLL_CALL_NS = 1000 * 1000 * 1000,
  MOST_RANKS_NAMED = 8,
};

/* An answer is only ever probed for, so it stays to be counted again. */
enum { REASON_TAG = 1, ANSWER_TAG = 2 };

static void nap(int64_t nanoseconds) { nanosleep(&(struct timespec){0, nanoseconds}, NULL); }

static bool has_answered(const oar_job *job, int rank) {
  int found = 0;
  job->mpi.MPI_Iprobe(rank, ANSWER_TAG, job->all.communicator, &found, &(oar_mpi_status){0});
  return found;
}

/* Returns how many are silent, and lists the first few. */
static int32_t list_silent(const oar_job *job, char *list, size_t capacity) {
  int32_t silent = 0;
  list[0] = '\0';
  for (int32_t rank = 0; rank < job->all.size; ++rank)
    if (rank != job->all.position && !has_answered(job, rank) && ++silent <= MOST_RANKS_NAMED)
      snprintf(list + strlen(list), capacity - strlen(list), "%s%" PRId32, silent > 1 ? ", " : "",
               rank);
  return silent;
}

/* Nothing waits for the sends, and one that fails only shows that a rank is gone. */
static void send_to_others(const oar_job *job, int tag, const void *data, size_t bytes) {
  for (int32_t rank = 0; rank < job->all.size; ++rank)
    if (rank != job->all.position)
      job->mpi.MPI_Isend(data, (int)bytes, job->mpi.byte, rank, tag, job->all.communicator,
                         &(oar_mpi_handle){0});
}

/* Leaves the outcome in `job->cause`. */
static void call_the_roll(oar_job *job, const oar_error *reason) {
  static oar_error sent;
  job->is_broken = true;
  job->cause = sent = *reason;
  if (!job->all.communicator)
    return;
  send_to_others(job, REASON_TAG, &sent, strlen(sent.message) + 1);
  send_to_others(job, ANSWER_TAG, &sent, 0);
  char list[128];
  int32_t silent;
  int64_t end = oar_cpu_nanoseconds() + ROLL_CALL_NS;
  while ((silent = list_silent(job, list, sizeof list)) > 0 && oar_cpu_nanoseconds() < end)
    nap(LONGEST_NAP_NS);
  if (silent == 1)
    oar_fail(&job->cause, OAR_JOB_FAILED, "rank %s does not answer: %s", list, sent.message);
  else if (silent > 1)
    oar_fail(&job->cause, OAR_JOB_FAILED, "ranks %s%s do not answer: %s", list,
             silent > MOST_RANKS_NAMED ? " and more" : "", sent.message);
}

static oar_status report_broken(const oar_job *job, oar_error *error) {
  *error = job->cause;
  return OAR_JOB_FAILED;
}

oar_status oar_break_on_failure(oar_job *job, oar_status status, oar_error *error) {
  if (status == OAR_OK)
    return OAR_OK;
  if (!job->is_broken) {
    oar_error reason;
    oar_fail(&reason, status, "rank %" PRId32 ": %s", job->all.position, error->message);
    call_the_roll(job, &reason);
  }
  return report_broken(job, error);
}

static bool answer_roll_call(oar_job *job) {
  const oar_mpi *mpi = &job->mpi;
  if (!job->all.communicator || !has_answered(job, mpi->any_source))
    return false;
  /* It was sent before the answer. */
  static oar_error reason = {"another rank has given up"};
  oar_mpi_handle request = 0;
  if (mpi->MPI_Irecv(&reason, sizeof reason, mpi->byte, mpi->any_source, REASON_TAG,
                     job->all.communicator, &request) == 0)
    mpi->MPI_Test(&request, &(int){0}, &(oar_mpi_status){0});
  call_the_roll(job, &reason);
  return true;
}

oar_status oar_wait(oar_job *job, oar_poll *poll, void *subject, const char *what,
                    oar_error *error) {
  int64_t start = oar_cpu_nanoseconds();
  int64_t patience = job->lacks_a_core ? CROWDED_PATIENCE_NS : PATIENCE_NS;
  for (bool is_done = false;;) {
    int64_t waited = oar_cpu_nanoseconds() - start;
    OAR_TRY(oar_break_on_failure(job, poll(job, subject, &is_done, error), error));
    if (is_done)
      return OAR_OK;
    if (waited < patience) {
      if (waited > YIELD_NS || job->lacks_a_core)
        sched_yield();
    } else if (answer_roll_call(job)) {
      return report_broken(job, error);
    } else if ((double)waited * 1e-9 > job->timeout) {
      oar_fail(error, OAR_JOB_FAILED,
               "rank %" PRId32 " gave up after %g s of waiting for %.300s; if the work is only "
               "slow, raise the time-out",
               job->all.position, job->timeout, what);
      call_the_roll(job, error);
      return report_broken(job, error);
    } else if ((uint64_t)(waited - patience) / AWAKE_NS_PER_BYTE < job->travelling_bytes) {
      sched_yield();
    } else {
      nap(waited / NAP_DIVISOR < LONGEST_NAP_NS ? waited / NAP_DIVISOR : LONGEST_NAP_NS);
    }
  }
}

static oar_status poll_request(oar_job *job, void *request, bool *is_done, oar_error *error) {
  int done = 0;
  OAR_TRY(OAR_MPI_CALL(&job->mpi, error, MPI_Test, request, &done, &(oar_mpi_status){0}));
  *is_done = done;
  return OAR_OK;
}

oar_status oar_wait_for_request(oar_job *job, oar_mpi_handle *request, const char *what,
                                oar_error *error) {
  return oar_wait(job, poll_request, request, what, error);
}

oar_status oar_gather_from_all(oar_job *job, const void *own, void *all, size_t bytes,
                               const char *what, oar_error *error) {
  const oar_mpi *mpi = &job->mpi;
  oar_mpi_handle request = 0;
  oar_status started = OAR_MPI_CALL(mpi, error, MPI_Iallgather, own, (int)bytes, mpi->byte, all,
                                    (int)bytes, mpi->byte, job->all.communicator, &request);
  OAR_TRY(oar_break_on_failure(job, started, error));
  return oar_wait_for_request(job, &request, what, error);
}

oar_status oar_broadcast(oar_job *job, const oar_group *group, int32_t root, void *data,
                         size_t bytes, const char *what, oar_error *error) {
  const oar_mpi *mpi = &job->mpi;
  oar_mpi_handle request = 0;
  oar_status started = OAR_MPI_CALL(mpi, error, MPI_Ibcast, data, (int)bytes, mpi->byte, root,
                                    group->communicator, &request);
  OAR_TRY(oar_break_on_failure(job, started, error));
  return oar_wait_for_request(job, &request, what, error);
}
