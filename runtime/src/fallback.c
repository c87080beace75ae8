#include "fallback.h"

#include "error.h"
#include "plan.h"

enum { VERSION = 1 };

oar_side oar_side_of_kernel(const oar_fallback *fallback, size_t kernel) {
  return kernel < fallback->first_kernel ? OAR_ON_DEVICE : OAR_ON_HOST;
}

size_t oar_number_on_side(const oar_fallback *fallback, size_t kernel) {
  return kernel < fallback->first_kernel ? kernel : kernel - fallback->first_kernel;
}

size_t oar_host_arena_bytes(const oar_entry_point *entry, const int64_t *values) {
  size_t bytes = 0;
  for (const oar_step *step = entry->steps; step < entry->steps + entry->step_count; ++step)
    for (size_t i = 0; i < step->buffer_count; ++i) {
      const oar_buffer *buffer = &step->buffers[i];
      size_t size = (size_t)values[buffer->size], end = (size_t)values[buffer->offset] + size;
      if (buffer->side == OAR_ON_HOST && buffer->space == OAR_ARENA && size > 0 && end > bytes)
        bytes = end;
    }
  return bytes;
}

static void read_section(oar_reader *reader, oar_plan *plan) {
  oar_fallback *fallback = &plan->fallback;
  if (oar_read_integer(reader) != VERSION)
    oar_refuse(reader, "ability", "a newer way to fall back to the CPU");
  fallback->first_kernel =
      oar_read_index(reader, plan->kernel_count + 1, "its fall-back names no kernel");
  fallback->architecture = oar_read_string(reader);
  fallback->features = oar_read_strings(reader, &fallback->feature_count);
  const oar_region *code = oar_find_section(&plan->artifact, "fallback/code");
  oar_require(reader, code && reader->left == 0, "its fall-back is incomplete");
  if (code)
    fallback->code = *code;
  fallback->is_present = true;
}

static oar_sides *sides_of(oar_plan *plan, oar_entry_point *entry, const oar_buffer *buffer) {
  switch (buffer->space) {
  case OAR_INPUT:
    return &entry->inputs[buffer->index].sides;
  case OAR_OUTPUT:
    return &entry->outputs[buffer->index].sides;
  case OAR_WEIGHT:
    return &plan->fallback.weights[buffer->index];
  case OAR_STATE:
    return entry->variant == plan->variants.first ? &plan->states[buffer->index].sides : NULL;
  default:
    return NULL;
  }
}

static void note_step(oar_reader *reader, oar_plan *plan, oar_entry_point *entry, oar_step *step) {
  if (step->kind == OAR_LAUNCH)
    oar_require(reader, step->side == oar_side_of_kernel(&plan->fallback, step->kernel),
                "a launch is not on its kernel's device");
  if (step->kind == OAR_COPY && step->buffers[0].side == step->buffers[1].side)
    step->side = step->buffers[0].side;
  for (size_t i = 0; i < step->buffer_count; ++i) {
    const oar_buffer *buffer = &step->buffers[i];
    oar_require(reader, step->kind == OAR_COPY || buffer->side == step->side,
                "a step uses another device's memory");
    oar_require(reader,
                buffer->side == OAR_ON_DEVICE || plan->fallback.is_present ||
                    plan->variants.count > 0,
                "a step uses the host's memory, but nothing falls back");
    plan->fallback.uses_host |= buffer->side == OAR_ON_HOST;
    oar_sides *sides = sides_of(plan, entry, buffer);
    if (sides)
      sides->has[buffer->side] = true;
  }
}

/* What the host never touches is the device's, even if nothing uses it. */
static void settle(oar_reader *reader, oar_sides *sides, bool is_written) {
  oar_require(reader, !(is_written && sides->has[OAR_ON_HOST] && sides->has[OAR_ON_DEVICE]),
              "a tensor that is written lies on two devices");
  sides->has[OAR_ON_DEVICE] |= !sides->has[OAR_ON_HOST];
}

static void find_sides(oar_reader *reader, oar_plan *plan) {
  plan->fallback.uses_host = plan->fallback.is_present;
  for (size_t i = 0; i < plan->state_count; ++i)
    plan->states[i].sides = (oar_sides){0};
  for (size_t e = 0; e < plan->entry_point_count; ++e) {
    oar_entry_point *entry = &plan->entry_points[e];
    for (size_t i = 0; i < entry->step_count; ++i)
      note_step(reader, plan, entry, &entry->steps[i]);
    for (size_t i = 0; i < entry->input_count; ++i)
      settle(reader, &entry->inputs[i].sides, entry->inputs[i].info.written);
    for (size_t i = 0; i < entry->output_count; ++i)
      settle(reader, &entry->outputs[i].sides, true);
  }
  for (size_t i = 0; i < plan->state_count; ++i)
    settle(reader, &plan->states[i].sides, true);
}

oar_status oar_find_sides(oar_plan *plan, oar_error *error) {
  oar_reader reader = oar_region_reader(&plan->artifact, NULL, error);
  find_sides(&reader, plan);
  return reader.status;
}

oar_status oar_read_fallback(oar_plan *plan, oar_error *error) {
  oar_artifact *artifact = &plan->artifact;
  plan->fallback.first_kernel = plan->kernel_count;
  const oar_region *section = oar_find_section(artifact, "fallback");
  oar_reader reader = oar_region_reader(artifact, section, error);
  if (section)
    read_section(&reader, plan);
  plan->fallback.weights = oar_reader_allocate(&reader, artifact->weight_count, sizeof(oar_sides));
  OAR_TRY(reader.status);
  for (size_t count = plan->variants.count; count > 1; --count) {
    plan->variants.first = count - 1;
    OAR_TRY(oar_find_sides(plan, error));
  }
  plan->variants.first = 0;
  return oar_find_sides(plan, error);
}
