#include "ranks/combine.h"

#include <stdalign.h>
#include <string.h>

#include "dtype.h"
#include "narrow_floats.h"

/* Elements at a time: few enough that the running results stay in the first cache. */
enum { STRETCH = 1024 };

/* Combines `count` terms into as many running results. */
typedef void folder(oar_combiner combiner, void *restrict results, const void *restrict terms,
                    size_t count);

#define EACH(expression)                                                                           \
  for (size_t i = 0; i < count; ++i)                                                               \
    a[i] = expression;                                                                             \
  break

/* Integers are added and multiplied in an unsigned `wide` type, so that they wrap. */
#define DEFINE_FOLDER(name, type, wide)                                                            \
  static void name(oar_combiner combiner, void *restrict results, const void *restrict terms,      \
                   size_t count) {                                                                 \
    type *a = results;                                                                             \
    const type *b = terms;                                                                         \
    switch (combiner) {                                                                            \
    case OAR_SUM:                                                                                  \
      EACH((type)((wide)a[i] + (wide)b[i]));                                                       \
    case OAR_PRODUCT:                                                                              \
      EACH((type)((wide)a[i] * (wide)b[i]));                                                       \
    case OAR_MAXIMUM:                                                                              \
      EACH(b[i] > a[i] || IS_NAN(b[i]) ? b[i] : a[i]);                                             \
    case OAR_MINIMUM:                                                                              \
      EACH(b[i] < a[i] || IS_NAN(b[i]) ? b[i] : a[i]);                                             \
    }                                                                                              \
  }

#define IS_NAN(x) false
DEFINE_FOLDER(fold_uint8, uint8_t, uint32_t)
DEFINE_FOLDER(fold_int8, int8_t, uint32_t)
DEFINE_FOLDER(fold_uint16, uint16_t, uint32_t)
DEFINE_FOLDER(fold_int16, int16_t, uint32_t)
DEFINE_FOLDER(fold_uint32, uint32_t, uint32_t)
DEFINE_FOLDER(fold_int32, int32_t, uint32_t)
DEFINE_FOLDER(fold_uint64, uint64_t, uint64_t)
DEFINE_FOLDER(fold_int64, int64_t, uint64_t)
#undef IS_NAN
#define IS_NAN(x) __builtin_isnan(x)
DEFINE_FOLDER(fold_float32, float, float)
DEFINE_FOLDER(fold_float64, double, double)

/* NULL for a narrow float. */
static folder *folder_for(oar_dtype dtype) {
  static folder *const FOLDERS[] = {
      [OAR_BOOL] = fold_uint8,      [OAR_UINT8] = fold_uint8,    [OAR_INT8] = fold_int8,
      [OAR_UINT16] = fold_uint16,   [OAR_INT16] = fold_int16,    [OAR_UINT32] = fold_uint32,
      [OAR_INT32] = fold_int32,     [OAR_UINT64] = fold_uint64,  [OAR_INT64] = fold_int64,
      [OAR_FLOAT32] = fold_float32, [OAR_FLOAT64] = fold_float64};
  return (size_t)dtype < OAR_COUNT(FOLDERS) ? FOLDERS[dtype] : NULL;
}

static const char *term(const oar_terms *terms, size_t index, size_t start) {
  return start + (terms->own && index == terms->own_index ? terms->own
                                                          : terms->blocks + index * terms->bytes);
}

static void combine_narrow(oar_dtype dtype, oar_combiner combiner, const oar_terms *terms,
                           size_t start, size_t count, void *result) {
  float results[STRETCH], widened[STRETCH];
  oar_widen(dtype, term(terms, 0, start), count, results);
  for (size_t index = 1; index < terms->count; ++index) {
    oar_widen(dtype, term(terms, index, start), count, widened);
    fold_float32(combiner, results, widened, count);
  }
  oar_narrow(dtype, results, count, result);
}

static void combine_wide(oar_dtype dtype, oar_combiner combiner, const oar_terms *terms,
                         size_t start, size_t count, void *result) {
  alignas(64) char results[STRETCH * sizeof(uint64_t)];
  size_t bytes = count * oar_dtype_size(dtype);
  memcpy(results, term(terms, 0, start), bytes);
  for (size_t index = 1; index < terms->count; ++index)
    folder_for(dtype)(combiner, results, term(terms, index, start), count);
  memcpy(result, results, bytes);
}

void oar_combine(oar_dtype dtype, oar_combiner combiner, const oar_terms *terms, void *result) {
  if (dtype == OAR_BOOL)
    combiner = combiner == OAR_SUM || combiner == OAR_MAXIMUM ? OAR_MAXIMUM : OAR_MINIMUM;
  size_t element = oar_dtype_size(dtype);
  for (size_t start = 0; start < terms->bytes; start += STRETCH * element) {
    size_t left = (terms->bytes - start) / element, count = left < STRETCH ? left : STRETCH;
    if (folder_for(dtype))
      combine_wide(dtype, combiner, terms, start, count, (char *)result + start);
    else
      combine_narrow(dtype, combiner, terms, start, count, (char *)result + start);
  }
}
