#include "expression.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

static bool floor_divide(int64_t left, int64_t right, int64_t *result) {
  if (left == INT64_MIN && right == -1)
    return false;
  *result = right == 0 ? 0 : left / right - (left % right != 0 && (left < 0) != (right < 0));
  return true;
}

static bool evaluate(const oar_expression *row, const int64_t *dimensions, const oar_mesh *mesh,
                     int32_t rank, const int64_t *values, int64_t *result) {
  switch (row->kind) {
  case OAR_CONSTANT:
    *result = row->left;
    return true;
  case OAR_DIMENSION:
    *result = dimensions[row->left];
    return true;
  case OAR_COORDINATE:
    *result = oar_coordinate(mesh, rank, (size_t)row->left);
    return true;
  case OAR_ADD:
    return !__builtin_add_overflow(values[row->left], values[row->right], result);
  case OAR_MUL:
    return !__builtin_mul_overflow(values[row->left], values[row->right], result);
  case OAR_FLOORDIV:
    return floor_divide(values[row->left], values[row->right], result);
  case OAR_MIN:
    *result = values[values[row->left] < values[row->right] ? row->left : row->right];
    return true;
  case OAR_MAX:
    *result = values[values[row->left] > values[row->right] ? row->left : row->right];
    return true;
  }
  return false;
}

bool oar_evaluate_expressions(const oar_entry_point *entry, const int64_t *dimensions,
                              const oar_mesh *mesh, int32_t rank, int64_t *values) {
  for (size_t i = 0; i < entry->expression_count; ++i)
    if (!evaluate(&entry->expressions[i], dimensions, mesh, rank, values, &values[i]))
      return false;
  return true;
}

typedef struct printer {
  const oar_entry_point *entry;
  char *next;
  /* Counts the terminator, so 1 means full. */
  size_t room;
} printer;

/* How tightly an operand must bind to go without parentheses. */
typedef enum precedence { SUM, PRODUCT, ATOM } precedence;

enum { MAX_PRINTED_DEPTH = 32 };

__attribute__((format(printf, 2, 3))) static void append(printer *out, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  size_t length = (size_t)vsnprintf(out->next, out->room, format, arguments);
  va_end(arguments);
  length = length < out->room ? length : out->room - 1;
  out->next += length;
  out->room -= length;
}

static void print(printer *out, int64_t id, precedence needed, int depth) {
  const oar_expression *row = &out->entry->expressions[id];
  if (out->room == 1 || depth == MAX_PRINTED_DEPTH) {
    append(out, "...");
  } else if (row->kind == OAR_CONSTANT) {
    append(out, "%" PRId64, row->left);
  } else if (row->kind == OAR_DIMENSION) {
    append(out, "%s", out->entry->dimensions[row->left].name);
  } else if (row->kind == OAR_MIN || row->kind == OAR_MAX) {
    append(out, row->kind == OAR_MIN ? "min(" : "max(");
    print(out, row->left, SUM, depth + 1);
    append(out, ", ");
    print(out, row->right, SUM, depth + 1);
    append(out, ")");
  } else {
    precedence own = row->kind == OAR_ADD ? SUM : PRODUCT;
    const oar_expression *right = &out->entry->expressions[row->right];
    append(out, "%s", own < needed ? "(" : "");
    print(out, row->left, own, depth + 1);
    if (own == SUM && right->kind == OAR_CONSTANT && right->left < 0) {
      append(out, " - %" PRIu64, -(uint64_t)right->left);
    } else {
      append(out, own == SUM ? " + " : row->kind == OAR_MUL ? " * " : " // ");
      print(out, row->right, own == SUM ? SUM : ATOM, depth + 1);
    }
    append(out, "%s", own < needed ? ")" : "");
  }
}

void oar_print_expression(const oar_entry_point *entry, oar_expression_id id, char *text,
                          size_t capacity) {
  print(&(printer){entry, text, capacity}, (int64_t)id, SUM, 0);
}
