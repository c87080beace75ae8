#include "weights/matching.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "error.h"
#include "weights/conversion.h"

enum { MOST_EXAMPLES = 3, EXAMPLE_BYTES = 180, COMPARED_ELEMENTS = 2048 };

typedef enum fault { MISSING, SHAPE, DTYPE, TIED, SURPLUS, FAULT_COUNT, NONE } fault;

static const char *const HEADINGS[FAULT_COUNT] = {
    "missing", "of the wrong shape", "of the wrong dtype", "tied in the model, but different here",
    "in layers that the model does not have"};

/* The faults of one kind. */
typedef struct tally {
  size_t count;
  size_t shown;
  char examples[EXAMPLE_BYTES];
} tally;

__attribute__((format(printf, 3, 4))) static void append(char *text, size_t capacity,
                                                         const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(text + strlen(text), capacity - strlen(text), format, values);
  va_end(values);
}

static void note(tally *kind, const char *example) {
  bool fits = strlen(kind->examples) + strlen(example) + 2 < EXAMPLE_BYTES;
  if (kind->count++ == 0 || (fits && kind->shown < MOST_EXAMPLES))
    append(kind->examples, EXAMPLE_BYTES, "%s%s", kind->shown++ ? "; " : "", example);
}

static void append_shape(char *example, const oar_shape *shape) {
  append(example, EXAMPLE_BYTES, "[");
  for (int32_t axis = 0; axis < shape->rank; ++axis)
    append(example, EXAMPLE_BYTES, "%s%" PRId64, axis ? ", " : "", shape->sizes[axis]);
  append(example, EXAMPLE_BYTES, "]");
}

const oar_stored_tensor *oar_find_piece(const oar_checkpoint *checkpoint, const oar_piece *piece) {
  const oar_stored_tensor *found = NULL;
  for (size_t i = 0; i < piece->name_count && !found; ++i)
    found = oar_checkpoint_find(checkpoint, piece->names[i]);
  return found;
}

static bool is_same_shape(const oar_shape *a, const oar_shape *b) {
  return a->rank == b->rank && memcmp(a->sizes, b->sizes, (size_t)a->rank * sizeof *a->sizes) == 0;
}

static fault find_fault(const oar_stored_tensor *tensor, const oar_piece *piece, oar_dtype dtype) {
  return !tensor                                                ? MISSING
         : !is_same_shape(&tensor->shape, &piece->stored_shape) ? SHAPE
         : !oar_can_convert(tensor->dtype, dtype)               ? DTYPE
                                                                : NONE;
}

static bool is_whole(const oar_checkpoint *checkpoint, const oar_form *form, oar_dtype dtype) {
  for (size_t i = 0; i < form->piece_count; ++i)
    if (find_fault(oar_find_piece(checkpoint, &form->pieces[i]), &form->pieces[i], dtype) != NONE)
      return false;
  return true;
}

const oar_form *oar_find_form(const oar_checkpoint *checkpoint, const oar_parameter *parameter) {
  for (size_t i = 0; i < parameter->form_count; ++i)
    if (is_whole(checkpoint, &parameter->forms[i], parameter->dtype))
      return &parameter->forms[i];
  return NULL;
}

/* The first form of which the checkpoint has any piece, or NULL. */
static const oar_form *find_attempt(const oar_checkpoint *checkpoint,
                                    const oar_parameter *parameter) {
  for (size_t i = 0; i < parameter->form_count; ++i)
    for (size_t j = 0; j < parameter->forms[i].piece_count; ++j)
      if (oar_find_piece(checkpoint, &parameter->forms[i].pieces[j]))
        return &parameter->forms[i];
  return NULL;
}

static void explain_absence(const oar_checkpoint *checkpoint, const oar_parameter *parameter,
                            tally *tallies) {
  const oar_form *attempt = find_attempt(checkpoint, parameter);
  if (!attempt && !parameter->optional)
    note(&tallies[MISSING], parameter->name);
  for (size_t i = 0; attempt && i < attempt->piece_count; ++i) {
    const oar_piece *piece = &attempt->pieces[i];
    const oar_stored_tensor *tensor = oar_find_piece(checkpoint, piece);
    fault kind = find_fault(tensor, piece, parameter->dtype);
    char example[EXAMPLE_BYTES] = "";
    append(example, sizeof example, "%s", tensor ? tensor->name : piece->names[0]);
    if (kind == SHAPE) {
      append(example, sizeof example, " is ");
      append_shape(example, &tensor->shape);
      append(example, sizeof example, ", not ");
      append_shape(example, &piece->stored_shape);
    } else if (kind == DTYPE) {
      const char *known = oar_dtype_name(tensor->dtype);
      append(example, sizeof example, " is %s, not %s", known ? known : tensor->dtype_name,
             oar_dtype_name(parameter->dtype));
    }
    if (kind != NONE)
      note(&tallies[kind], example);
  }
}

static oar_status compare(const oar_stored_tensor *a, const oar_stored_tensor *b, oar_dtype dtype,
                          bool *differ, oar_error *error) {
  size_t count = (size_t)oar_element_count(&a->shape);
  for (size_t start = 0; start < count && !*differ; start += COMPARED_ELEMENTS) {
    uint64_t left[COMPARED_ELEMENTS] = {0}, right[COMPARED_ELEMENTS] = {0};
    size_t length = count - start < COMPARED_ELEMENTS ? count - start : COMPARED_ELEMENTS;
    OAR_TRY(oar_read_elements(a, start, length, dtype, left, error));
    OAR_TRY(oar_read_elements(b, start, length, dtype, right, error));
    *differ = memcmp(left, right, sizeof left) != 0;
  }
  return OAR_OK;
}

/* A model that was trained untied would be wrong with either of its two tensors. */
static oar_status check_ties(const oar_checkpoint *checkpoint, const oar_parameter *parameter,
                             const oar_form *chosen, tally *tied, oar_error *error) {
  const oar_stored_tensor *first = oar_find_piece(checkpoint, &chosen->pieces[0]);
  const oar_form *end = parameter->forms + parameter->form_count;
  for (const oar_form *form = chosen + 1; form < end && chosen->piece_count == 1; ++form) {
    const oar_stored_tensor *other = oar_find_piece(checkpoint, &form->pieces[0]);
    if (form->piece_count > 1 || !is_whole(checkpoint, form, parameter->dtype) || other == first ||
        !is_same_shape(&first->shape, &other->shape))
      continue;
    bool differ = false;
    OAR_TRY(compare(first, other, parameter->dtype, &differ, error));
    if (differ) {
      char example[EXAMPLE_BYTES] = "";
      append(example, sizeof example, "%s and %s", first->name, other->name);
      note(tied, example);
      break;
    }
  }
  return OAR_OK;
}

static oar_status report(const char *path, const tally *tallies, oar_error *error) {
  char lines[sizeof error->message] = "";
  for (size_t kind = 0; kind < FAULT_COUNT; ++kind) {
    const tally *faults = &tallies[kind];
    if (faults->count > 0)
      append(lines, sizeof lines, "\n  %zu %s: %s%s", faults->count, HEADINGS[kind],
             faults->examples, faults->shown < faults->count ? "; ..." : "");
  }
  return *lines ? oar_fail(error, OAR_INVALID_ARGUMENT,
                           "the weights in %.300s do not fit the model:%s", path, lines)
                : OAR_OK;
}

oar_status oar_open_matching(const char *path, const oar_parameters *parameters,
                             oar_checkpoint *checkpoint, oar_error *error) {
  OAR_TRY(oar_checkpoint_open(path, checkpoint, error));
  tally tallies[FAULT_COUNT] = {{0}};
  for (size_t i = 0; i < parameters->count; ++i) {
    const oar_parameter *parameter = &parameters->items[i];
    const oar_form *form = oar_find_form(checkpoint, parameter);
    if (form)
      OAR_TRY(check_ties(checkpoint, parameter, form, &tallies[TIED], error));
    else
      explain_absence(checkpoint, parameter, tallies);
  }
  for (size_t i = 0; i < parameters->surplus_count; ++i)
    if (oar_checkpoint_find(checkpoint, parameters->surplus[i]))
      note(&tallies[SURPLUS], parameters->surplus[i]);
  return report(path, tallies, error);
}
