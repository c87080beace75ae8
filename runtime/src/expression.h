/* An entry point's table of size expressions. */

#ifndef OAR_EXPRESSION_H
#define OAR_EXPRESSION_H

#include "plan.h"

/* Stores the value of every row. Returns false if one overflows. */
bool oar_evaluate_expressions(const oar_entry_point *entry, const int64_t *dimensions,
                              const oar_mesh *mesh, int32_t rank, int64_t *values);

/* Spells a row that does not depend on the rank as Python would, cut short if it does not fit. */
void oar_print_expression(const oar_entry_point *entry, oar_expression_id id, char *text,
                          size_t capacity);

#endif
