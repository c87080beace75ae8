#include "variants.h"

#include "binding.h"
#include "error.h"
#include "expression.h"
#include "host_memory.h"
#include "model.h"
#include "ranks/agreement.h"

enum { VERSION = 1 };

static const char SECTION[] = "variants";

bool oar_has_variants(const oar_plan *plan) { return oar_find_section(&plan->artifact, SECTION); }

static size_t read_bytes(oar_reader *reader) {
  return oar_read_index(reader, INT64_MAX, "a variant has a negative size");
}

static void read_planned_sizes(oar_reader *reader, const oar_plan *plan, oar_entry_point *entry) {
  int64_t *dimensions = oar_reader_allocate(reader, entry->dimension_count, sizeof *dimensions);
  entry->planned_values = oar_reader_allocate(reader, entry->expression_count, sizeof(int64_t));
  for (size_t i = 0; i < entry->dimension_count && reader->status == OAR_OK; ++i) {
    const oar_dimension *dimension = &entry->dimensions[i];
    dimensions[i] = oar_read_integer(reader);
    oar_require(reader, dimension->minimum <= dimensions[i] && dimensions[i] <= dimension->maximum,
                "a planned size is outside its range");
  }
  if (reader->status == OAR_OK)
    oar_require(reader,
                oar_evaluate_expressions(entry, dimensions, &plan->artifact.mesh,
                                         plan->rank == OAR_EVERY_RANK ? 0 : plan->rank,
                                         entry->planned_values),
                "a size overflows for the planned inputs");
  if (reader->status == OAR_OK)
    reader->status = oar_check_sizes(plan, entry, entry->planned_values, reader->error);
}

oar_status oar_read_variants(oar_plan *plan, oar_error *error) {
  static const char PROBLEM[] = "its variants do not have as many entry points each";
  const oar_region *section = oar_find_section(&plan->artifact, SECTION);
  if (!section)
    return OAR_OK;
  oar_reader reader = oar_region_reader(&plan->artifact, section, error);
  if (oar_read_integer(&reader) != VERSION)
    oar_refuse(&reader, "ability", "a newer kind of variants");
  plan->variants.limit = read_bytes(&reader);
  size_t count = oar_read_index(&reader, plan->entry_point_count + 1, PROBLEM);
  oar_require(&reader, count > 0 && plan->entry_point_count % count == 0, PROBLEM);
  for (size_t i = 0; i < plan->entry_point_count && reader.status == OAR_OK; ++i) {
    oar_entry_point *entry = &plan->entry_points[i];
    entry->variant = i / (plan->entry_point_count / count);
    entry->stored_bytes = read_bytes(&reader);
    read_planned_sizes(&reader, plan, entry);
  }
  oar_require(&reader, reader.left == 0, "bytes follow its variants");
  plan->variants.count = count;
  return reader.status;
}

static size_t plus(size_t first, size_t second) {
  return first > SIZE_MAX - second ? SIZE_MAX : first + second;
}

static size_t tensor_bytes(const oar_tensor_spec *specs, size_t count, const int64_t *values) {
  size_t bytes = 0;
  for (size_t i = 0; i < count; ++i) {
    oar_tensor tensor = oar_resolve_tensor(&specs[i], values);
    bytes = plus(bytes, oar_tensor_bytes(&tensor));
  }
  return bytes;
}

/* What the limit counts. */
static size_t held_bytes(const oar_entry_point *entry, const int64_t *values) {
  return plus(plus(entry->stored_bytes, (size_t)values[entry->arena_bytes]),
              plus(tensor_bytes(entry->inputs, entry->input_count, values),
                   tensor_bytes(entry->outputs, entry->output_count, values)));
}

static size_t needed_bytes(const oar_entry_point *entry, const int64_t *values) {
  int64_t scratch = 0;
  for (const oar_step *step = entry->steps; step < entry->steps + entry->step_count; ++step)
    if (step->kind == OAR_LAUNCH && step->side == OAR_ON_DEVICE &&
        values[step->scratch_bytes] > scratch)
      scratch = values[step->scratch_bytes];
  return plus(held_bytes(entry, values), (size_t)scratch);
}

bool oar_variant_fits(const oar_plan *plan, const oar_entry_point *entry, const int64_t *values) {
  return held_bytes(entry, values) <= plan->variants.limit &&
         needed_bytes(entry, values) <= plan->variants.free_bytes;
}

static size_t slack(size_t size, size_t page) {
  return size > page / 2 ? (page - size % page) % page : 0;
}

/* Less what the last page of each weight and state will leave unused. */
static oar_status ask_device(const oar_model *model, size_t *bytes, oar_error *error) {
  const oar_device_memory *memory = model->driver.memory;
  const oar_plan *plan = &model->plan;
  oar_device_error cause;
  OAR_TRY(
      oar_device_outcome(memory->free_bytes(model->driver.device, bytes, &cause), &cause, error));
  size_t unused = 0;
  for (size_t i = 0; i < plan->state_count; ++i)
    unused = plus(unused, slack(plan->states[i].size, memory->page_bytes));
  for (size_t i = 0; i < plan->artifact.weight_count; ++i)
    if (plan->fallback.weights[i].has[OAR_ON_DEVICE])
      unused = plus(unused, slack(plan->artifact.weights[i].size, memory->page_bytes));
  *bytes -= unused < *bytes ? unused : *bytes;
  return OAR_OK;
}

static oar_status find_fastest(oar_model *model, uint64_t *number, oar_error *error) {
  oar_plan *plan = &model->plan;
  const oar_job *job = model->ranks.job;
  size_t *free_bytes = &plan->variants.free_bytes, needed = 0;
  if (plan->entry_point_count != plan->variants.count)
    return oar_fail(error, OAR_INVALID_ARTIFACT, "a variant of its plan has several entry points");
  *free_bytes = SIZE_MAX;
  if (model->driver.memory)
    OAR_TRY(ask_device(model, free_bytes, error));
  else if (model->driver.uses_host_memory)
    *free_bytes = oar_free_host_memory("/proc/meminfo", "/proc/self/cgroup", "/sys/fs/cgroup") /
                  (size_t)(job ? job->host_size : 1);
  for (*number = 0; *number < plan->variants.count; ++*number) {
    const oar_entry_point *entry = &plan->entry_points[*number];
    if ((needed = needed_bytes(entry, entry->planned_values)) <= *free_bytes)
      return OAR_OK;
  }
  return oar_fail(error, OAR_OUT_OF_MEMORY,
                  "out of memory: the leanest variant of the step needs %zu bytes at the planned "
                  "sizes, but the device '%s' has %zu free",
                  needed, model->driver.api->name, *free_bytes);
}

static bool finds_its_states(const oar_plan *plan, const oar_entry_point *entry) {
  for (const oar_step *step = entry->steps; step < entry->steps + entry->step_count; ++step)
    for (const oar_buffer *each = step->buffers; each < step->buffers + step->buffer_count; ++each)
      if (each->space == OAR_STATE && each->side != oar_home(plan->states[each->index].sides))
        return false;
  return true;
}

static oar_status agree(const oar_model *model, oar_status status, uint64_t *number,
                        oar_error *error) {
  oar_vote vote = {.topic = OAR_LOADING,
                   .status = status,
                   .fingerprint = model->plan.artifact.identity,
                   .number = *number};
  if (model->ranks.job)
    status = oar_agree(model->ranks.job, &vote, error);
  *number = model->ranks.job ? vote.highest : *number;
  return status;
}

oar_status oar_choose_variant(oar_model *model, oar_status status, oar_error *error) {
  oar_plan *plan = &model->plan;
  uint64_t first = 0;
  if (status == OAR_OK)
    status = find_fastest(model, &first, error);
  OAR_TRY(agree(model, status, &first, error));
  plan->variants.first = first;
  plan->entry_points += first;
  plan->entry_point_count -= first;
  status = oar_find_sides(plan, error);

  size_t kept = 1;
  while (kept < plan->entry_point_count && finds_its_states(plan, &plan->entry_points[kept]))
    ++kept;
  uint64_t dropped = plan->entry_point_count - kept;
  OAR_TRY(agree(model, status, &dropped, error));
  plan->entry_point_count -= dropped;
  return oar_find_sides(plan, error);
}
