/* This process as a rank of an MPI job. It joins once, and stays until it exits. */

#ifndef OAR_RANKS_JOB_H
#define OAR_RANKS_JOB_H

#include <pthread.h>
#include <sys/types.h>

#include "mesh.h"
#include "ranks/mpi_library.h"

#define OAR_DEFAULT_TIMEOUT 60.0

/* The ranks that a collective joins. */
typedef struct oar_group {
  oar_mpi_handle communicator;
  int32_t size;
  int32_t position;
} oar_group;

typedef struct oar_job {
  oar_mpi mpi;
  /* Every rank, apart from the application's own traffic. */
  oar_group all;
  pid_t process;
  bool needs_main_thread;

  /* This rank's place among those of its host, their number, and its share of their cores. */
  int32_t host_position;
  int32_t host_size;
  int32_t threads;
  bool lacks_a_core;
  /* Of the exchanges that have started, and not finished. */
  size_t travelling_bytes;

  /* Held from oar_job_enter to oar_job_exit, and needed for all that follows. */
  pthread_mutex_t lock;
  /* In seconds. */
  double timeout;
  /* The ranks are out of step for good, and `cause` says why. */
  bool is_broken;
  oar_error cause;
  /* What the others hear if they need this rank after it has left. */
  oar_error farewell;
  /* Room for each rank's vote. */
  struct oar_vote *votes;
  uint64_t agreements;
  struct oar_known_group *groups;
} oar_job;

/* Sets `*job` to NULL if the process is in no job. Every rank must call it. */
oar_status oar_job_join(double timeout, oar_job **job, oar_error *error);

/* Takes the job for one thread, which may do so again, unless it fails. */
oar_status oar_job_enter(oar_job *job, double timeout, oar_error *error);
void oar_job_exit(oar_job *job);

/* Every rank must call it, straight after an agreement: MPI makes a group only by blocking. */
oar_status oar_job_find_group(oar_job *job, const oar_mesh *mesh, const oar_axes *axes,
                              oar_group *group, oar_error *error);

/* For a program that is about to exit with an error. True if rank 0 has it too, or will hear of it
 * as soon as it needs this rank, so that this one need not print it. */
bool oar_leave_to_first_rank(const char *message);

#endif
