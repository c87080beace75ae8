#include "plan.h"

#include <inttypes.h>
#include <string.h>

#include "binding.h"
#include "corruption.h"
#include "dtype.h"
#include "error.h"
#include "expression.h"
#include "host_copies.h"
#include "ranks/stages.h"

static const char *const OPERATORS[] = {"constant", "dimension", "coordinate", "add",
                                        "mul",      "floordiv",  "min",        "max"};
/* For each side. */
static const char *const SPACES[] = {"input",      "output",     "weight",      "state",
                                     "arena",      "host input", "host output", "host weight",
                                     "host state", "host arena"};
static const char *const STEP_KINDS[] = {"launch", "copy", "collective", "wait",
                                         "test",   "jump", "commit",     "turn"};
static const char *const CHECK_KINDS[] = {"index",  "divisor", "finite",
                                          "status", "size",    "checksum"};

static bool read_flag(oar_reader *reader) {
  return oar_read_index(reader, 2, "a flag is neither 0 nor 1");
}

static oar_expression_id read_expression_id(oar_reader *reader, const oar_entry_point *entry) {
  return oar_read_index(reader, entry->expression_count, "a size names no expression");
}

/* What the caller or another rank sees must be the same on every rank. */
static oar_expression_id read_common_size(oar_reader *reader, const oar_entry_point *entry) {
  oar_expression_id id = read_expression_id(reader, entry);
  oar_require(reader, reader->status != OAR_OK || !entry->expressions[id].depends_on_rank,
              "the size of a tensor or a collective depends on the rank");
  return id;
}

static void read_dimension(oar_reader *reader, oar_dimension *dimension) {
  dimension->name = oar_read_string(reader);
  dimension->minimum = oar_read_integer(reader);
  dimension->maximum = oar_read_integer(reader);
  dimension->example = oar_read_integer(reader);
  dimension->input = (size_t)oar_read_integer(reader);
  dimension->axis = (size_t)oar_read_integer(reader);
  dimension->scale = oar_read_integer(reader);
  dimension->offset = oar_read_integer(reader);
  oar_require(reader, dimension->scale > 0, "a dimension's scale is not positive");
  oar_require(reader,
              dimension->minimum <= dimension->example && dimension->example <= dimension->maximum,
              "a dimension's example is outside its range");
}

static bool has_source(const oar_dimension *dimension, const oar_entry_point *entry) {
  if (dimension->input >= entry->input_count)
    return false;
  const oar_tensor_info *input = &entry->inputs[dimension->input].info;
  return !input->optional && dimension->axis < (size_t)input->rank;
}

static void read_expression(oar_reader *reader, const oar_plan *plan, const oar_entry_point *entry,
                            size_t row) {
  oar_expression *expression = &entry->expressions[row];
  expression->kind = oar_read_choice(reader, "operator", OPERATORS, OAR_COUNT(OPERATORS));
  expression->left = oar_read_integer(reader);
  expression->right = oar_read_integer(reader);
  size_t left = (size_t)expression->left, right = (size_t)expression->right;
  if (expression->kind == OAR_DIMENSION) {
    oar_require(reader, left < entry->dimension_count, "an expression names no dimension");
  } else if (expression->kind == OAR_COORDINATE) {
    oar_require(reader, left < plan->artifact.mesh.axis_count, "an expression names no mesh axis");
    expression->depends_on_rank = true;
  } else if (expression->kind != OAR_CONSTANT) {
    oar_require(reader, left < row && right < row, "an expression comes before its operands");
    expression->depends_on_rank =
        reader->status == OAR_OK &&
        (entry->expressions[left].depends_on_rank || entry->expressions[right].depends_on_rank);
  }
}

static oar_dtype read_dtype(oar_reader *reader) {
  const char *name = oar_read_string(reader);
  oar_dtype dtype = oar_dtype_named(name);
  if (dtype == OAR_DTYPE_NONE)
    oar_refuse(reader, "dtype", name);
  return dtype;
}

static void read_tensor(oar_reader *reader, const oar_entry_point *entry, oar_tensor_spec *tensor) {
  oar_tensor_info *info = &tensor->info;
  info->struct_size = sizeof *info;
  info->name = oar_read_string(reader);
  info->dtype = read_dtype(reader);
  info->rank =
      (int32_t)oar_read_index(reader, OAR_MAX_RANK + 1, "an input or output has too many axes");
  for (int32_t axis = 0; axis < info->rank; ++axis)
    tensor->shape[axis] = read_common_size(reader, entry);
  info->written = read_flag(reader);
  info->optional = read_flag(reader);
  tensor->default_element = oar_read_integer(reader);
  if (info->optional && oar_dtype_size(info->dtype) > sizeof tensor->default_element)
    oar_refuse(reader, "dtype for an optional input", oar_dtype_name(info->dtype));
}

static oar_tensor_spec *read_tensors(oar_reader *reader, const oar_entry_point *entry,
                                     size_t *count) {
  oar_tensor_spec *tensors = oar_read_list(reader, sizeof *tensors, count);
  for (size_t i = 0; i < *count && reader->status == OAR_OK; ++i)
    read_tensor(reader, entry, &tensors[i]);
  return tensors;
}

static oar_buffer read_buffer(oar_reader *reader, const oar_plan *plan,
                              const oar_entry_point *entry, const oar_step *step) {
  const size_t tensor_counts[OAR_SPACE_COUNT] = {[OAR_INPUT] = entry->input_count,
                                                 [OAR_OUTPUT] = entry->output_count,
                                                 [OAR_WEIGHT] = plan->artifact.weight_count,
                                                 [OAR_STATE] = plan->state_count,
                                                 [OAR_ARENA] = 1};
  oar_buffer buffer;
  size_t space = oar_read_choice(reader, "memory space", SPACES, OAR_COUNT(SPACES));
  buffer.space = space % OAR_SPACE_COUNT;
  buffer.side = space / OAR_SPACE_COUNT;
  buffer.index = oar_read_index(reader, tensor_counts[buffer.space], "a buffer names no tensor");
  buffer.offset = read_expression_id(reader, entry);
  buffer.size =
      step->collective ? read_common_size(reader, entry) : read_expression_id(reader, entry);
  return buffer;
}

static void read_launch(oar_reader *reader, const oar_plan *plan, const oar_entry_point *entry,
                        oar_step *step) {
  step->kernel = oar_read_index(reader, plan->kernel_count, "a launch names no kernel");
  step->buffers = oar_read_list(reader, sizeof *step->buffers, &step->buffer_count);
  for (size_t i = 0; i < step->buffer_count; ++i)
    step->buffers[i] = read_buffer(reader, plan, entry, step);
  step->scalars = oar_read_list(reader, sizeof *step->scalars, &step->scalar_count);
  for (size_t i = 0; i < step->scalar_count; ++i)
    step->scalars[i] = read_expression_id(reader, entry);
  step->work = read_expression_id(reader, entry);
  step->grain = read_expression_id(reader, entry);
  step->scratch_bytes = read_expression_id(reader, entry);
  step->label = oar_read_string(reader);
}

/* Adds a source and a destination to the step's buffers. */
static void read_route(oar_reader *reader, const oar_plan *plan, const oar_entry_point *entry,
                       oar_step *step) {
  oar_buffer source = read_buffer(reader, plan, entry, step);
  oar_buffer destination = read_buffer(reader, plan, entry, step);
  if (reader->status != OAR_OK)
    return;
  step->buffers[step->buffer_count++] = source;
  step->buffers[step->buffer_count++] = destination;
  bool writable = destination.space == OAR_INPUT ? entry->inputs[destination.index].info.written
                                                 : destination.space != OAR_WEIGHT;
  oar_require(reader, writable,
              step->collective ? "a collective writes to read-only memory"
                               : "a copy writes to read-only memory");
}

static void read_copy(oar_reader *reader, const oar_plan *plan, const oar_entry_point *entry,
                      oar_step *step) {
  step->buffers = oar_reader_allocate(reader, 2, sizeof *step->buffers);
  read_route(reader, plan, entry, step);
  step->label = "a copy";
}

static void read_collective(oar_reader *reader, oar_plan *plan, const oar_entry_point *entry,
                            oar_step *step) {
  step->collective = oar_read_collective(reader, plan);
  step->buffers = oar_reader_allocate(reader, OAR_COLLECTIVE_BUFFERS, sizeof *step->buffers);
  read_route(reader, plan, entry, step);
  if (read_flag(reader)) {
    step->collective->is_ragged = true;
    oar_require(reader, step->collective->kind == OAR_ALL_TO_ALL,
                "only an all-to-all may have counts");
    read_route(reader, plan, entry, step);
    step->collective->row_bytes = read_common_size(reader, entry);
  }
  step->label = oar_read_string(reader);
}

static void read_test(oar_reader *reader, const oar_plan *plan, const oar_entry_point *entry,
                      oar_step *step) {
  step->buffers = oar_reader_allocate(reader, 1, sizeof *step->buffers);
  oar_buffer predicate = read_buffer(reader, plan, entry, step);
  if (reader->status == OAR_OK)
    step->buffers[step->buffer_count++] = predicate;
  step->label = "a test";
}

static void read_jump(oar_reader *reader, const oar_plan *plan, const oar_entry_point *entry,
                      oar_step *step) {
  size_t own = (size_t)(step - entry->steps);
  step->awaited = oar_read_index(reader, own, "a jump names no earlier test");
  oar_require(reader, reader->status != OAR_OK || entry->steps[step->awaited].kind == OAR_TEST,
              "a jump names no earlier test");
  step->when = read_flag(reader);
  step->target = oar_read_index(reader, entry->step_count + 1, "a jump leads to no step");
  oar_require(reader, step->target > own || step->target <= step->awaited,
              "a loop does not repeat its test");
  if (plan->artifact.mesh.axis_count > 0)
    oar_refuse(reader, "ability", "jumps on a mesh");
}

static void read_turn(oar_reader *reader, oar_step *step) {
  step->period = (uint64_t)oar_read_integer(reader);
  step->remainder = oar_read_index(reader, step->period, "a turn lies outside its period");
}

static void read_placement(oar_reader *reader, const oar_entry_point *entry, oar_step *step) {
  int64_t device = oar_read_integer(reader);
  step->side = device == OAR_ON_HOST && step->kind == OAR_LAUNCH ? OAR_ON_HOST : OAR_ON_DEVICE;
  if (device != step->side)
    oar_refuse(reader, "ability", "several devices");
  int64_t queue = oar_read_integer(reader);
  step->is_overlapped = queue == 1 && (step->kind == OAR_COLLECTIVE || step->kind == OAR_COPY);
  if (queue != step->is_overlapped)
    oar_refuse(reader, "ability", "several queues");
  if (oar_read_integer(reader) != (step->kind == OAR_WAIT))
    oar_refuse(reader, "ability", "events");
  if (step->kind == OAR_WAIT)
    step->awaited = oar_read_index(reader, entry->step_count, "a wait names no step");
}

static void read_step(oar_reader *reader, oar_plan *plan, const oar_entry_point *entry,
                      oar_step *step) {
  step->kind = oar_read_choice(reader, "kind of step", STEP_KINDS, OAR_COUNT(STEP_KINDS));
  read_placement(reader, entry, step);
  if (step->kind == OAR_LAUNCH)
    read_launch(reader, plan, entry, step);
  else if (step->kind == OAR_COPY)
    read_copy(reader, plan, entry, step);
  else if (step->kind == OAR_COLLECTIVE)
    read_collective(reader, plan, entry, step);
  else if (step->kind == OAR_TEST)
    read_test(reader, plan, entry, step);
  else if (step->kind == OAR_JUMP)
    read_jump(reader, plan, entry, step);
  else if (step->kind == OAR_TURN)
    read_turn(reader, step);
  oar_require(reader, step == entry->steps || step[-1].kind != OAR_TURN || step->kind == OAR_LAUNCH,
              "a turn is not followed by a launch");
}

static void describe_shape(oar_reader *reader, const oar_entry_point *entry,
                           const int64_t *example_values, oar_tensor_spec *tensor) {
  for (int32_t axis = 0; axis < tensor->info.rank; ++axis) {
    oar_expression_id size = tensor->shape[axis];
    tensor->info.shape[axis] = tensor->info.example_shape[axis] = example_values[size];
    if (entry->expressions[size].kind == OAR_CONSTANT)
      continue;
    char text[256];
    oar_print_expression(entry, size, text, sizeof text);
    char *kept = oar_reader_allocate(reader, strlen(text) + 1, 1);
    tensor->info.dynamic_sizes[axis] = kept ? strcpy(kept, text) : NULL;
    tensor->info.shape[axis] = -1;
  }
}

/* Each call checks its own sizes. Trying the example's here refuses most bad plans at load. */
static void try_example(oar_reader *reader, const oar_plan *plan, oar_entry_point *entry) {
  int64_t *dimensions = oar_reader_allocate(reader, entry->dimension_count, sizeof *dimensions);
  int64_t *values = oar_reader_allocate(reader, entry->expression_count, sizeof *values);
  if (reader->status != OAR_OK)
    return;
  for (size_t i = 0; i < entry->dimension_count; ++i)
    dimensions[i] = entry->dimensions[i].example;
  const oar_mesh *mesh = &plan->artifact.mesh;
  int32_t first = plan->rank == OAR_EVERY_RANK ? 0 : plan->rank;
  int32_t end = plan->rank == OAR_EVERY_RANK ? oar_rank_count(mesh) : first + 1;
  for (int32_t rank = first; rank < end && reader->status == OAR_OK; ++rank) {
    oar_require(reader, oar_evaluate_expressions(entry, dimensions, mesh, rank, values),
                "a size overflows for the example inputs");
    if (reader->status == OAR_OK)
      reader->status = oar_check_sizes(plan, entry, values, reader->error);
  }
  for (size_t i = 0; i < entry->input_count; ++i)
    describe_shape(reader, entry, values, &entry->inputs[i]);
  for (size_t i = 0; i < entry->output_count; ++i)
    describe_shape(reader, entry, values, &entry->outputs[i]);
}

static void read_entry_point(oar_reader *reader, oar_plan *plan, oar_entry_point *entry) {
  entry->name = oar_read_string(reader);
  entry->dimensions = oar_read_list(reader, sizeof *entry->dimensions, &entry->dimension_count);
  for (size_t i = 0; i < entry->dimension_count; ++i)
    read_dimension(reader, &entry->dimensions[i]);
  entry->expressions = oar_read_list(reader, sizeof *entry->expressions, &entry->expression_count);
  for (size_t i = 0; i < entry->expression_count; ++i)
    read_expression(reader, plan, entry, i);
  entry->inputs = read_tensors(reader, entry, &entry->input_count);
  entry->outputs = read_tensors(reader, entry, &entry->output_count);
  for (size_t i = 0; i < entry->dimension_count; ++i)
    oar_require(reader, has_source(&entry->dimensions[i], entry),
                "a dimension is not an axis of a required input");
  entry->arena_bytes = read_expression_id(reader, entry);
  entry->steps = oar_read_list(reader, sizeof *entry->steps, &entry->step_count);
  for (size_t i = 0; i < entry->step_count; ++i)
    read_step(reader, plan, entry, &entry->steps[i]);
  oar_match_copies(reader, entry);
  oar_match_waits(reader, plan, entry);
  try_example(reader, plan, entry);
}

static void read_state(oar_reader *reader, const oar_artifact *artifact, oar_state *state) {
  oar_tensor_info *info = &state->info;
  *info = (oar_tensor_info){.struct_size = sizeof *info, .written = true};
  info->name = oar_read_string(reader);
  info->dtype = read_dtype(reader);
  info->rank = (int32_t)oar_read_index(reader, OAR_MAX_RANK + 1, "a state has too many axes");
  oar_tensor tensor = {.dtype = info->dtype, .rank = info->rank};
  for (int32_t axis = 0; axis < info->rank; ++axis)
    tensor.shape[axis] = info->shape[axis] = info->example_shape[axis] = oar_read_integer(reader);
  state->size = oar_tensor_bytes(&tensor);
  oar_require(reader, state->size != SIZE_MAX, "a state's size is negative or too large");
  state->is_zeroed = !read_flag(reader);
  if (state->is_zeroed)
    return;
  state->initial_weight = oar_read_index(reader, artifact->weight_count, "a state names no weight");
  oar_require(reader,
              reader->status != OAR_OK ||
                  artifact->weights[state->initial_weight].size == state->size,
              "a state does not fit its weight");
}

static void read_plan(oar_reader *reader, oar_plan *plan) {
  plan->target = oar_read_string(reader);
  plan->device = oar_read_string(reader);
  plan->architecture = oar_read_string(reader);
  plan->features = oar_read_strings(reader, &plan->feature_count);
  plan->kernels = oar_read_strings(reader, &plan->kernel_count);
  plan->checks = oar_read_list(reader, sizeof *plan->checks, &plan->check_count);
  for (size_t i = 0; i < plan->check_count; ++i) {
    plan->checks[i].kind = oar_read_choice(reader, "check", CHECK_KINDS, OAR_COUNT(CHECK_KINDS));
    plan->checks[i].where = oar_read_string(reader);
  }
  plan->states = oar_read_list(reader, sizeof *plan->states, &plan->state_count);
  for (size_t i = 0; i < plan->state_count; ++i)
    read_state(reader, &plan->artifact, &plan->states[i]);
  plan->entry_points = oar_read_list(reader, sizeof *plan->entry_points, &plan->entry_point_count);
  for (size_t i = 0; i < plan->entry_point_count; ++i)
    read_entry_point(reader, plan, &plan->entry_points[i]);
  oar_require(reader, plan->entry_point_count > 0, "it has no entry point");
  oar_require(reader, reader->left == 0, "bytes follow its plan");
}

oar_status oar_plan_open(const char *path, oar_plan *plan, oar_error *error) {
  OAR_TRY(oar_artifact_open(path, &plan->artifact, error));
  return oar_plan_read(plan, OAR_EVERY_RANK, error);
}

oar_status oar_plan_read(oar_plan *plan, int32_t rank, oar_error *error) {
  plan->rank = rank;
  OAR_TRY(oar_artifact_verify(&plan->artifact, rank, error));
  oar_reader reader = oar_region_reader(&plan->artifact, &plan->artifact.plan, error);
  read_plan(&reader, plan);
  OAR_TRY(reader.status);
  OAR_TRY(oar_read_variants(plan, error));
  OAR_TRY(oar_keep_own_stages(plan, error));
  OAR_TRY(oar_read_fallback(plan, error));
  OAR_TRY(oar_read_generation_settings(plan, error));
  OAR_TRY(oar_read_check_period(plan, error));
  OAR_TRY(oar_read_recipe(&plan->artifact, plan->kernel_count, rank, &plan->recipe, error));
  return oar_keep_own_weights(plan, error);
}

oar_status oar_explain_fault(const oar_plan *plan, oar_device_fault fault, oar_error *error) {
  if (fault.code < 1 || (size_t)fault.code > plan->check_count)
    return oar_fail(error, OAR_CHECK_FAILED, "a kernel reported the unknown error %" PRId64,
                    fault.code);
  const oar_check *check = &plan->checks[fault.code - 1];
  if (check->kind == OAR_CHECK_CHECKSUM)
    return oar_fail(error, OAR_CORRUPT_RESULT, "the kernel %s, has computed a wrong sum",
                    check->where);
  if (check->kind == OAR_CHECK_FINITE)
    return oar_fail(error, OAR_CHECK_FAILED, "a weight is not finite: NaN or infinity in %s",
                    check->where);
  if (check->kind == OAR_CHECK_STATUS)
    return oar_fail(error, OAR_CHECK_FAILED, "the status %" PRId64 " came from %s", fault.value,
                    check->where);
  if (check->kind == OAR_CHECK_SIZE)
    return oar_fail(error, OAR_CHECK_FAILED, "the size %" PRId64 " does not fit %s", fault.value,
                    check->where);
  if (check->kind == OAR_CHECK_DIVISOR)
    return oar_fail(error, OAR_CHECK_FAILED, "integer division by zero in %s", check->where);
  return oar_fail(error, OAR_CHECK_FAILED,
                  "index %" PRId64 " is out of range for size %" PRId64 " in %s", fault.value,
                  fault.bound, check->where);
}

void oar_plan_close(oar_plan *plan) { oar_artifact_close(&plan->artifact); }
