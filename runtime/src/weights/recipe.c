#include "weights/recipe.h"

#include "dtype.h"

enum { RECIPE_VERSION = 1 };

/* More than any machine's memory, and little enough that no count of bytes overflows. */
static const size_t SIZE_LIMIT = (size_t)1 << 56;

int64_t oar_element_count(const oar_shape *shape) {
  int64_t count = 1;
  for (int32_t axis = 0; axis < shape->rank; ++axis)
    if (__builtin_mul_overflow(count, shape->sizes[axis], &count))
      return -1;
  return count;
}

static int64_t read_size(oar_reader *reader) {
  return (int64_t)oar_read_index(reader, SIZE_LIMIT, "a size for binding weights is out of range");
}

/* Returns the number of elements. */
static int64_t read_shape(oar_reader *reader, oar_shape *shape) {
  shape->rank = (int32_t)oar_read_index(reader, OAR_MAX_RANK + 1, "a parameter has too many axes");
  for (int32_t axis = 0; axis < shape->rank; ++axis)
    shape->sizes[axis] = read_size(reader);
  int64_t count = oar_element_count(shape);
  oar_require(reader, (size_t)count < SIZE_LIMIT, "a parameter is too large");
  return reader->status == OAR_OK ? count : 0;
}

static void read_view(oar_reader *reader, const oar_shape *extents, int64_t element_count,
                      oar_view *view) {
  int64_t last = view->offset = read_size(reader), reach;
  bool overflows = false;
  for (int32_t axis = 0; axis < extents->rank; ++axis) {
    view->strides[axis] = read_size(reader);
    overflows |= __builtin_mul_overflow(view->strides[axis], extents->sizes[axis] - 1, &reach) ||
                 __builtin_add_overflow(last, reach, &last);
  }
  oar_require(reader, oar_element_count(extents) == 0 || (!overflows && last < element_count),
              "a piece lies outside its tensor");
}

static void read_form(oar_reader *reader, int64_t element_count, oar_form *form) {
  int64_t left = element_count;
  form->pieces = oar_read_list(reader, sizeof *form->pieces, &form->piece_count);
  for (size_t i = 0; i < form->piece_count && left >= 0; ++i) {
    oar_piece *piece = &form->pieces[i];
    piece->names = oar_read_strings(reader, &piece->name_count);
    oar_require(reader, piece->name_count > 0, "a piece has no name");
    int64_t stored_count = read_shape(reader, &piece->stored_shape);
    left -= read_shape(reader, &piece->extents);
    read_view(reader, &piece->extents, stored_count, &piece->source);
    read_view(reader, &piece->extents, element_count, &piece->destination);
  }
  oar_require(reader, form->piece_count > 0 && left == 0, "pieces do not add up to a parameter");
}

static void read_parameter(oar_reader *reader, oar_parameter *parameter) {
  parameter->name = oar_read_string(reader);
  const char *dtype = oar_read_string(reader);
  parameter->dtype = oar_dtype_named(dtype);
  if (parameter->dtype == OAR_DTYPE_NONE)
    oar_refuse(reader, "dtype", dtype);
  int64_t element_count = read_shape(reader, &parameter->shape);
  parameter->size = (size_t)element_count * oar_dtype_size(parameter->dtype);
  parameter->optional = oar_read_index(reader, 2, "a flag is neither 0 nor 1");
  parameter->forms = oar_read_list(reader, sizeof *parameter->forms, &parameter->form_count);
  for (size_t i = 0; i < parameter->form_count; ++i)
    read_form(reader, element_count, &parameter->forms[i]);
}

void oar_read_parameters(oar_reader *reader, oar_parameters *parameters) {
  if (oar_read_integer(reader) != RECIPE_VERSION)
    oar_refuse(reader, "ability", "a newer way to bind weights");
  parameters->items = oar_read_list(reader, sizeof *parameters->items, &parameters->count);
  for (size_t i = 0; i < parameters->count; ++i)
    read_parameter(reader, &parameters->items[i]);
  parameters->surplus = oar_read_strings(reader, &parameters->surplus_count);
}

static bool has_own_bytes(const oar_artifact *artifact, size_t slot) {
  return slot < artifact->weight_count && artifact->weights[slot].data;
}

static bool is_filled(const oar_artifact *artifact, const oar_recipe *recipe, size_t slot) {
  return recipe->slots[slot].parameter || recipe->slots[slot].is_computed ||
         has_own_bytes(artifact, slot);
}

static void read_slots(oar_reader *reader, const oar_artifact *artifact, oar_recipe *recipe) {
  size_t temporaries = oar_read_index(reader, reader->left / 8, "a list is too long");
  size_t count = artifact->weight_count + temporaries;
  recipe->slots = oar_reader_allocate(reader, count, sizeof *recipe->slots);
  recipe->slot_count = recipe->slots ? count : 0;
  for (size_t i = 0; i < recipe->slot_count; ++i)
    recipe->slots[i].size =
        i < artifact->weight_count ? artifact->weights[i].size : (size_t)read_size(reader);

  for (size_t i = 0; i < recipe->parameters.count; ++i) {
    const oar_parameter *parameter = &recipe->parameters.items[i];
    size_t index = oar_read_index(reader, recipe->slot_count, "a parameter names no slot");
    if (reader->status != OAR_OK)
      return;
    oar_slot *slot = &recipe->slots[index];
    oar_require(reader, !slot->parameter && slot->size == parameter->size,
                "a parameter does not fit its slot");
    oar_require(reader, !parameter->optional || has_own_bytes(artifact, index),
                "an optional parameter has no default");
    slot->parameter = parameter;
  }
}

static void read_launch(oar_reader *reader, const oar_artifact *artifact, size_t kernel_count,
                        oar_recipe *recipe, oar_fixed_launch *launch) {
  launch->kernel = oar_read_index(reader, kernel_count, "a launch names no kernel");
  size_t results = (size_t)oar_read_integer(reader);
  launch->slots = oar_read_list(reader, sizeof *launch->slots, &launch->slot_count);
  oar_require(reader, results > 0 && results <= launch->slot_count, "a launch has no result");
  for (size_t i = 0; i < launch->slot_count; ++i) {
    size_t index = oar_read_index(reader, recipe->slot_count, "a launch names no slot");
    if (reader->status != OAR_OK)
      return;
    oar_slot *slot = &recipe->slots[index];
    bool is_result = i + results >= launch->slot_count;
    /* A kernel may take several launches, which share their results. */
    oar_require(reader,
                is_result ? !slot->parameter && (slot->is_computed || !slot->last_use)
                          : is_filled(artifact, recipe, index),
                "a launch reads a slot before it is filled, or overwrites one");
    slot->is_computed |= is_result;
    slot->last_use = launch;
    launch->slots[i] = index;
  }
  launch->scalars = oar_read_list(reader, sizeof *launch->scalars, &launch->scalar_count);
  for (size_t i = 0; i < launch->scalar_count; ++i)
    launch->scalars[i] = oar_read_integer(reader);
  launch->work = read_size(reader);
  launch->grain = read_size(reader);
  launch->scratch_bytes = (size_t)read_size(reader);
}

static void read_coordinates(oar_reader *reader, const oar_mesh *mesh, int32_t rank,
                             oar_recipe *recipe) {
  static const char PROBLEM[] = "a coordinate names no scalar or no mesh axis";
  size_t count = oar_read_index(reader, reader->left / 8, "a list is too long");
  for (size_t i = 0; i < count; ++i) {
    size_t number = oar_read_index(reader, recipe->launch_count, PROBLEM);
    if (reader->status != OAR_OK)
      return;
    oar_fixed_launch *launch = &recipe->launches[number];
    size_t scalar = oar_read_index(reader, launch->scalar_count, PROBLEM);
    size_t axis = oar_read_index(reader, mesh->axis_count, PROBLEM);
    if (reader->status == OAR_OK && rank != OAR_EVERY_RANK)
      launch->scalars[scalar] = oar_coordinate(mesh, rank, axis);
  }
}

static void read_section(oar_reader *reader, const oar_artifact *artifact, size_t kernel_count,
                         int32_t rank, oar_recipe *recipe) {
  oar_read_parameters(reader, &recipe->parameters);
  read_slots(reader, artifact, recipe);
  recipe->launches = oar_read_list(reader, sizeof *recipe->launches, &recipe->launch_count);
  for (size_t i = 0; i < recipe->launch_count; ++i)
    read_launch(reader, artifact, kernel_count, recipe, &recipe->launches[i]);
  if (reader->left > 0 && artifact->mesh.axis_count > 0)
    read_coordinates(reader, &artifact->mesh, rank, recipe);
  oar_require(reader, reader->left == 0, "bytes follow its binding");
}

oar_status oar_read_recipe(oar_artifact *artifact, size_t kernel_count, int32_t rank,
                           oar_recipe *recipe, oar_error *error) {
  const oar_region *section = oar_find_section(artifact, "binding");
  oar_reader reader = oar_region_reader(artifact, section, error);
  if (section)
    read_section(&reader, artifact, kernel_count, rank, recipe);
  for (size_t i = 0; i < artifact->weight_count; ++i)
    oar_require(&reader,
                recipe->slots ? is_filled(artifact, recipe, i) : has_own_bytes(artifact, i),
                "nothing fills a weight that it leaves out");
  return reader.status;
}
