#include "ranks/stages.h"

#include "error.h"

enum { VERSION = 1 };

static const char SECTION[] = "pipeline";

static void keep_entry_points(oar_reader *reader, oar_plan *plan) {
  static const char PROBLEM[] = "its pipeline does not give each position an entry point";
  const oar_mesh *mesh = &plan->artifact.mesh;
  if (oar_read_integer(reader) != VERSION)
    oar_refuse(reader, "ability", "a newer kind of pipeline");
  size_t axis = oar_read_index(reader, mesh->axis_count, "its pipeline names no mesh axis");
  oar_require(reader, (size_t)oar_read_integer(reader) == plan->entry_point_count, PROBLEM);
  if (reader->status != OAR_OK)
    return;
  size_t positions = (size_t)mesh->sizes[axis], kept = 0;
  size_t *counts = oar_reader_allocate(reader, positions, sizeof *counts);
  for (size_t i = 0; i < plan->entry_point_count; ++i) {
    size_t position = oar_read_index(reader, positions, PROBLEM);
    if (reader->status != OAR_OK)
      return;
    ++counts[position];
    if (plan->rank == OAR_EVERY_RANK || position == (size_t)oar_coordinate(mesh, plan->rank, axis))
      plan->entry_points[kept++] = plan->entry_points[i];
  }
  for (size_t position = 0; position < positions; ++position)
    oar_require(reader, counts[position] == counts[0], PROBLEM);
  oar_require(reader, reader->left == 0, "bytes follow its pipeline");
  plan->entry_point_count = kept;
}

/* `numbers` has one more than each state's new index, or 0 for one that nothing uses. */
static void visit_states(oar_plan *plan, size_t *numbers, bool renumbers) {
  for (size_t e = 0; e < plan->entry_point_count; ++e) {
    const oar_entry_point *entry = &plan->entry_points[e];
    for (const oar_step *step = entry->steps; step < entry->steps + entry->step_count; ++step)
      for (oar_buffer *buffer = step->buffers; buffer < step->buffers + step->buffer_count;
           ++buffer) {
        if (buffer->space == OAR_STATE && renumbers)
          buffer->index = numbers[buffer->index] - 1;
        else if (buffer->space == OAR_STATE)
          numbers[buffer->index] = 1;
      }
  }
}

static void keep_states(oar_reader *reader, oar_plan *plan) {
  size_t *numbers = oar_reader_allocate(reader, plan->state_count, sizeof *numbers), kept = 0;
  if (reader->status != OAR_OK)
    return;
  visit_states(plan, numbers, false);
  for (size_t i = 0; i < plan->state_count; ++i)
    /* Every rank has those of the whole step, such as the learning rate. */
    if (numbers[i] || plan->states[i].info.name[0] == '#') {
      plan->states[kept++] = plan->states[i];
      numbers[i] = kept;
    }
  plan->state_count = kept;
  visit_states(plan, numbers, true);
}

oar_status oar_keep_own_stages(oar_plan *plan, oar_error *error) {
  const oar_region *section = oar_find_section(&plan->artifact, SECTION);
  if (!section)
    return OAR_OK;
  oar_reader reader = oar_region_reader(&plan->artifact, section, error);
  keep_entry_points(&reader, plan);
  if (reader.status == OAR_OK && plan->rank != OAR_EVERY_RANK)
    keep_states(&reader, plan);
  return reader.status;
}

static bool fills_any(const oar_recipe *recipe, const oar_fixed_launch *launch,
                      const bool *needed) {
  for (size_t i = 0; i < launch->slot_count; ++i)
    if (needed[launch->slots[i]] && recipe->slots[launch->slots[i]].is_computed)
      return true;
  return false;
}

/* Adds to `needed` what the remaining launches read. */
static void keep_launches(oar_recipe *recipe, bool *needed) {
  size_t first = recipe->launch_count;
  for (size_t i = recipe->launch_count; i-- > 0;) {
    const oar_fixed_launch launch = recipe->launches[i];
    if (!fills_any(recipe, &launch, needed))
      continue;
    for (size_t j = 0; j < launch.slot_count; ++j)
      needed[launch.slots[j]] = true;
    recipe->launches[--first] = launch;
  }
  if (first > 0)
    recipe->launches += first;
  recipe->launch_count -= first;
  for (size_t i = 0; i < recipe->launch_count; ++i)
    for (size_t j = 0; j < recipe->launches[i].slot_count; ++j)
      recipe->slots[recipe->launches[i].slots[j]].last_use = &recipe->launches[i];
}

oar_status oar_keep_own_weights(oar_plan *plan, oar_error *error) {
  oar_artifact *artifact = &plan->artifact;
  if (plan->rank == OAR_EVERY_RANK || !oar_find_section(artifact, SECTION))
    return oar_artifact_verify_weights(artifact, plan->rank, NULL, error);
  oar_reader reader = oar_region_reader(artifact, NULL, error);
  bool *needed = oar_reader_allocate(&reader, artifact->weight_count + plan->recipe.slot_count,
                                     sizeof *needed);
  OAR_TRY(reader.status);
  for (size_t i = 0; i < artifact->weight_count; ++i)
    needed[i] =
        plan->fallback.weights[i].has[OAR_ON_DEVICE] || plan->fallback.weights[i].has[OAR_ON_HOST];
  for (size_t i = 0; i < plan->state_count; ++i)
    if (!plan->states[i].is_zeroed)
      needed[plan->states[i].initial_weight] = true;
  keep_launches(&plan->recipe, needed);
  return oar_artifact_verify_weights(artifact, plan->rank, needed, error);
}
