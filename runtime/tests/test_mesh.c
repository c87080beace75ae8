/* Meshes, a rank's view of a sharded artifact, and its share of a host. None of it needs a job. */

#include <limits.h>

#include "check.h"
#include "plan.h"
#include "ranks/host.h"

static void test_groups(void) {
  const oar_mesh mesh = {3, {"a", "b", "c"}, {2, 3, 4}};
  const oar_axes minor_first = {2, {2, 0}}, none = {0};
  CHECK(oar_rank_count(&mesh) == 24 && oar_group_size(&mesh, &minor_first) == 8);
  for (int32_t rank = 0; rank < 24; ++rank) {
    int32_t a = rank / 12, b = rank / 4 % 3, c = rank % 4;
    CHECK(oar_coordinate(&mesh, rank, 1) == b);
    CHECK(oar_group_position(&mesh, &minor_first, rank) == 2 * c + a);
    CHECK(oar_first_of_group(&mesh, &minor_first, rank) == 4 * b);
    CHECK(oar_first_of_group(&mesh, &none, rank) == rank);
  }
  char text[9];
  oar_print_mesh(&mesh, text, sizeof text);
  CHECK(strcmp(text, "a=2,b=3,") == 0);
}

static void open_for(const char *path, int32_t rank, oar_plan *plan) {
  *plan = (oar_plan){0};
  CHECK_OK(oar_artifact_open(path, &plan->artifact, &error));
  CHECK_OK(oar_plan_read(plan, rank, &error));
}

static void test_each_rank_has_its_own_shard(void) {
  for (int32_t rank = 0; rank < 6; ++rank) {
    oar_plan plan;
    open_for("every_kind.oar", rank, &plan);
    const int16_t *shard = (const int16_t *)plan.artifact.weights[1].data;
    CHECK(plan.artifact.weights[1].size == 16 && shard[7] == 8 * (rank % 3 * 2 + rank / 3) + 7);
    CHECK(plan.grouping_count == 3 && plan.last_ticket == 1);
    oar_plan_close(&plan);
  }
}

/* They are the last four words: a count, and then a launch, a scalar and an axis. */
static void test_coordinates_in_the_binding(void) {
  oar_plan plan;
  open_for("bound_by_rank.oar", 2, &plan);
  CHECK(plan.recipe.launches[0].scalars[0] == 2);
  oar_region *section = &plan.artifact.sections[0];
  uint64_t *words = malloc(section->size);
  section->data = memcpy(words, section->data, section->size);
  for (size_t i = section->size / 8 - 4; i < section->size / 8; ++i) {
    const uint64_t was = words[i], wrong[] = {was + 1, INT64_MAX, UINT64_MAX};
    for (size_t j = 0; j < OAR_COUNT(wrong); ++j) {
      words[i] = wrong[j];
      CHECK(oar_read_recipe(&plan.artifact, plan.kernel_count, 2, &(oar_recipe){0}, &error) ==
            OAR_INVALID_ARTIFACT);
    }
    words[i] = was;
  }
  free(words);
  oar_plan_close(&plan);
}

static oar_seat seat(uint64_t host, size_t first_core, size_t end) {
  oar_seat made = {.host = host};
  for (size_t core = first_core; core < end; ++core)
    CPU_SET(core, &made.cores);
  return made;
}

static void test_shares_of_cores(void) {
  const oar_seat unbound[] = {seat(1, 0, 6), seat(1, 0, 6), seat(2, 0, 6), seat(1, 0, 6)};
  CHECK((int)oar_share_of_cores(unbound, 4, 0, INT_MAX) == 2);
  CHECK((int)oar_share_of_cores(unbound, 4, 2, INT_MAX) == 6);
  CHECK((int)oar_share_of_cores(unbound, 4, 3, 3) == 1);
  CHECK(oar_share_of_cores(unbound, 4, 3, 2) < 1);
  const oar_seat bound[] = {seat(1, 0, 4), seat(1, 4, 8), seat(1, 4, 8)};
  CHECK((int)oar_share_of_cores(bound, 3, 0, INT_MAX) == 4);
  CHECK((int)oar_share_of_cores(bound, 3, 1, INT_MAX) == 2);
}

int main(void) {
  test_groups();
  test_each_rank_has_its_own_shard();
  test_coordinates_in_the_binding();
  test_shares_of_cores();
  oar_model *model;
  CHECK_FAILS(oar_model_load("every_kind.oar", NULL, &model, &error), OAR_INVALID_ARGUMENT,
              "in no MPI job");
}
