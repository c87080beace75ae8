#include "ranks/job.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "error.h"
#include "ranks/agreement.h"
#include "ranks/host.h"
#include "ranks/waiting.h"

/* Groups last as long as the process, since the ranks need not free a model at the same time. */
typedef struct oar_known_group {
  int32_t mesh_sizes[OAR_MAX_MESH_AXES];
  oar_axes axes;
  oar_group group;
  struct oar_known_group *next;
} oar_known_group;

static oar_job the_job = {.lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP,
                          .farewell = {"it has left the job"}};

static bool is_finalized(const oar_mpi *mpi) {
  int finalized = 0;
  mpi->MPI_Finalized(&finalized);
  return finalized;
}

/* A rank that exits without MPI_Finalize makes the launcher end all the others. */
static void leave(void) {
  oar_job *job = &the_job;
  if (getpid() != job->process || pthread_mutex_trylock(&job->lock) != 0)
    return;
  job->timeout = INFINITY;
  if (!is_finalized(&job->mpi) && job->votes && oar_agree_to_leave(job))
    job->mpi.MPI_Finalize();
  pthread_mutex_unlock(&job->lock);
}

static oar_status initialize(oar_job *job, oar_error *error) {
  const oar_mpi *mpi = &job->mpi;
  int level;
  OAR_TRY(OAR_MPI_CALL(mpi, error, MPI_Init_thread, NULL, NULL, mpi->thread_serialized, &level));
  atexit(leave);
  return OAR_OK;
}

static oar_status meet(oar_job *job, oar_error *error) {
  const oar_mpi *mpi = &job->mpi;
  OAR_TRY(OAR_MPI_CALL(mpi, error, MPI_Comm_size, mpi->world, &job->all.size));
  OAR_TRY(OAR_MPI_CALL(mpi, error, MPI_Comm_rank, mpi->world, &job->all.position));
  /* MPI may still write to it after a time-out. */
  static oar_mpi_handle own;
  oar_mpi_handle request = 0;
  OAR_TRY(OAR_MPI_CALL(mpi, error, MPI_Comm_idup, mpi->world, &own, &request));
  OAR_TRY(oar_wait_for_request(job, &request, "the other ranks to load the model", error));
  job->all.communicator = own;
  OAR_TRY(OAR_MPI_CALL(mpi, error, MPI_Comm_set_errhandler, own, mpi->errors_return));
  OAR_TRY(oar_share_host(job, error));
  job->votes = calloc((size_t)job->all.size + 1, sizeof *job->votes);
  return job->votes ? OAR_OK : oar_fail_to_allocate(error);
}

static oar_status check_caller(const oar_job *job, oar_error *error) {
  if (is_finalized(&job->mpi))
    return oar_fail(error, OAR_JOB_FAILED, "MPI has been finalized");
  int is_main = 1;
  if (job->needs_main_thread)
    job->mpi.MPI_Is_thread_main(&is_main);
  if (!is_main)
    return oar_fail(error, OAR_UNSUPPORTED,
                    "MPI was initialized for one thread only; use that thread, or ask for "
                    "MPI_THREAD_SERIALIZED");
  if (job->is_broken)
    return oar_fail(error, OAR_JOB_FAILED, "the job has failed: %s", job->cause.message);
  return OAR_OK;
}

static oar_status join(oar_job *job, oar_error *error) {
  const oar_mpi *mpi = &job->mpi;
  OAR_TRY(oar_mpi_open(&job->mpi, error));
  int initialized = 0, level = 0;
  if (mpi->MPI_Initialized)
    mpi->MPI_Initialized(&initialized);
  if (!initialized && !oar_is_launched())
    return OAR_OK;
  OAR_TRY(check_caller(job, error));
  if (!initialized)
    OAR_TRY(initialize(job, error));
  OAR_TRY(OAR_MPI_CALL(mpi, error, MPI_Query_thread, &level));
  job->needs_main_thread = level < mpi->thread_serialized;
  OAR_TRY(check_caller(job, error));
  job->process = getpid();
  return oar_break_on_failure(job, meet(job, error), error);
}

static oar_status refuse_after_fork(const oar_job *job, oar_error *error) {
  if (job->process == 0 || job->process == getpid())
    return OAR_OK;
  return oar_fail(error, OAR_UNSUPPORTED, "a child of fork is no rank of its parent's MPI job");
}

oar_status oar_job_join(double timeout, oar_job **joined, oar_error *error) {
  oar_job *job = &the_job;
  OAR_TRY(refuse_after_fork(job, error));
  pthread_mutex_lock(&job->lock);
  job->timeout = timeout;
  oar_status status = job->process ? check_caller(job, error) : join(job, error);
  *joined = status == OAR_OK && job->process ? job : NULL;
  pthread_mutex_unlock(&job->lock);
  return status;
}

oar_status oar_job_enter(oar_job *job, double timeout, oar_error *error) {
  OAR_TRY(refuse_after_fork(job, error));
  pthread_mutex_lock(&job->lock);
  job->timeout = timeout;
  oar_status status = check_caller(job, error);
  if (status != OAR_OK)
    oar_job_exit(job);
  return status;
}

void oar_job_exit(oar_job *job) { pthread_mutex_unlock(&job->lock); }

static oar_status add_group(oar_job *job, const oar_mesh *mesh, const oar_axes *axes,
                            oar_error *error) {
  int32_t rank = job->all.position;
  oar_group group = {0, oar_group_size(mesh, axes), oar_group_position(mesh, axes, rank)};
  OAR_TRY(OAR_MPI_CALL(&job->mpi, error, MPI_Comm_split, job->all.communicator,
                       oar_first_of_group(mesh, axes, rank), group.position, &group.communicator));
  oar_known_group *known = malloc(sizeof *known);
  if (!known)
    return oar_fail_to_allocate(error);
  *known = (oar_known_group){.axes = *axes, .group = group, .next = job->groups};
  memcpy(known->mesh_sizes, mesh->sizes, sizeof mesh->sizes);
  job->groups = known;
  return OAR_OK;
}

oar_status oar_job_find_group(oar_job *job, const oar_mesh *mesh, const oar_axes *axes,
                              oar_group *group, oar_error *error) {
  const oar_known_group *known = job->groups;
  while (known && (memcmp(known->mesh_sizes, mesh->sizes, sizeof mesh->sizes) != 0 ||
                   memcmp(&known->axes, axes, sizeof *axes) != 0))
    known = known->next;
  if (!known)
    OAR_TRY(oar_break_on_failure(job, add_group(job, mesh, axes, error), error));
  *group = (known ? known : job->groups)->group;
  return OAR_OK;
}

bool oar_leave_to_first_rank(const char *message) {
  oar_job *job = &the_job;
  if (job->process != getpid() || job->is_broken)
    return false;
  oar_fail(&job->farewell, OAR_JOB_FAILED, "%s", message);
  return job->all.position != 0;
}
