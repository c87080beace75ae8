/* A sharded model's place in its job: its groups, on the host and on the device. */

#ifndef OAR_RANKS_MEMBERSHIP_H
#define OAR_RANKS_MEMBERSHIP_H

#include "driver.h"
#include "plan.h"
#include "ranks/job.h"

typedef struct oar_circle {
  oar_group group;
  /* NULL if the device has no collectives, or the group has one member. */
  oar_device_communicator *on_device;
} oar_circle;

typedef struct oar_membership {
  /* NULL if the model runs on one rank. */
  oar_job *job;
  double timeout;
  /* One for each of the plan's groupings. */
  oar_circle *circles;
  size_t circle_count;
} oar_membership;

/* Joins the job if the mesh has several ranks, and refuses a job of another size. */
oar_status oar_join_for_mesh(const oar_mesh *mesh, double timeout, oar_membership *membership,
                             oar_error *error);

/* Every rank must call it inside the job, with the outcome of all its loading so far. */
oar_status oar_form_circles(const oar_plan *plan, const oar_driver *driver, oar_status status,
                            oar_membership *membership, oar_error *error);

void oar_release_circles(const oar_driver *driver, oar_membership *membership);

#endif
