#include "ranks/membership.h"

#include <inttypes.h>
#include <stdlib.h>

#include "error.h"
#include "ranks/agreement.h"
#include "ranks/waiting.h"

oar_status oar_join_for_mesh(const oar_mesh *mesh, double timeout, oar_membership *membership,
                             oar_error *error) {
  int32_t needed = oar_rank_count(mesh);
  if (needed == 1)
    return OAR_OK;
  oar_job *job;
  OAR_TRY(oar_job_join(timeout, &job, error));
  if (job && job->all.size == needed) {
    *membership = (oar_membership){.job = job, .timeout = timeout};
    return OAR_OK;
  }
  char axes[200];
  oar_print_mesh(mesh, axes, sizeof axes);
  if (!job)
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "it is sharded over %" PRId32 " processes (%s), but this process is in no MPI "
                    "job\nStart the program with mpiexec -n %" PRId32 ", or use oarlock run.",
                    needed, axes, needed);
  return oar_fail(error, OAR_INVALID_ARGUMENT,
                  "it is sharded over %" PRId32 " processes (%s), but the MPI job has %" PRId32
                  "\nStart %" PRId32 ", or compile it for another mesh.",
                  needed, axes, job->all.size, needed);
}

static oar_status agree(const oar_plan *plan, oar_job *job, oar_status status, oar_error *error) {
  oar_vote vote = {.topic = OAR_LOADING, .status = status, .fingerprint = plan->artifact.identity};
  return oar_agree(job, &vote, error);
}

/* Making a communicator blocks until all members do, so they first agree that they can. */
static oar_status connect_devices(const oar_plan *plan, const oar_driver *driver, oar_job *job,
                                  oar_circle *circle, oar_error *error) {
  /* MPI may still write to it after a time-out. */
  static oar_device_unique_id id;
  const oar_device_collectives *collectives = driver->collectives;
  const oar_group *group = &circle->group;
  oar_device_error cause;
  oar_device_status made = collectives->prepare(driver->device, &cause);
  if (made == OAR_DEVICE_OK && group->position == 0)
    made = collectives->get_unique_id(driver->device, &id, &cause);
  OAR_TRY(agree(plan, job, oar_device_outcome(made, &cause, error), error));
  OAR_TRY(oar_broadcast(job, group, 0, &id, sizeof id, "the name of a communicator", error));
  oar_device_communicator *communicator;
  made = collectives->create_communicator(driver->device, &id, group->size, group->position,
                                          &communicator, &cause);
  if (made == OAR_DEVICE_OK)
    circle->on_device = communicator;
  return agree(plan, job, oar_device_outcome(made, &cause, error), error);
}

oar_status oar_form_circles(const oar_plan *plan, const oar_driver *driver, oar_status status,
                            oar_membership *membership, oar_error *error) {
  oar_job *job = membership->job;
  membership->circles = calloc(plan->grouping_count + 1, sizeof *membership->circles);
  if (membership->circles)
    membership->circle_count = plan->grouping_count;
  else if (status == OAR_OK)
    status = oar_fail_to_allocate(error);
  OAR_TRY(agree(plan, job, status, error));
  for (const oar_grouping *grouping = plan->groupings; grouping; grouping = grouping->next) {
    oar_circle *circle = &membership->circles[grouping->index];
    if (oar_group_size(&plan->artifact.mesh, &grouping->axes) == 1)
      continue;
    OAR_TRY(oar_job_find_group(job, &plan->artifact.mesh, &grouping->axes, &circle->group, error));
    if (driver->collectives)
      OAR_TRY(connect_devices(plan, driver, job, circle, error));
  }
  return OAR_OK;
}

void oar_release_circles(const oar_driver *driver, oar_membership *membership) {
  for (size_t i = 0; i < membership->circle_count; ++i) {
    oar_device_communicator *communicator = membership->circles[i].on_device;
    if (communicator && membership->job->is_broken)
      driver->collectives->abort_communicator(communicator);
    if (communicator)
      driver->collectives->destroy_communicator(communicator);
  }
  free(membership->circles);
}
