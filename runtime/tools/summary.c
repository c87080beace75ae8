#include "summary.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "dtype.h"

enum { SHOWN_ELEMENTS = 6 };

/* A format without infinities uses its highest exponent for numbers, and has one NaN. */
static double decode_float(uint64_t bits, int exponent_bits, int fraction_bits, bool has_infinity) {
  uint64_t fraction_mask = (1u << fraction_bits) - 1, fraction = bits & fraction_mask;
  int highest = (1 << exponent_bits) - 1, exponent = (int)(bits >> fraction_bits) & highest;
  double sign = bits >> (exponent_bits + fraction_bits) ? -1 : 1;
  if (exponent == highest && (has_infinity || fraction == fraction_mask))
    return fraction ? NAN : sign * INFINITY;
  uint64_t significand = exponent ? fraction_mask + 1 + fraction : fraction;
  return sign * ldexp((double)significand, (exponent ? exponent : 1) - highest / 2 - fraction_bits);
}

static double float_value(oar_dtype dtype, uint64_t bits) {
  double wide;
  switch (dtype) {
  case OAR_FLOAT4_E2M1FN:
    return (bits & 8 ? -1 : 1) * (const double[]){0, 0.5, 1, 1.5, 2, 3, 4, 6}[bits & 7];
  case OAR_FLOAT8_E8M0FNU:
    return bits == 0xFF ? NAN : ldexp(1, (int)bits - 127);
  case OAR_FLOAT8_E4M3FN:
    return decode_float(bits, 4, 3, false);
  case OAR_FLOAT8_E5M2:
    return decode_float(bits, 5, 2, true);
  case OAR_FLOAT16:
    return decode_float(bits, 5, 10, true);
  case OAR_BFLOAT16:
    return decode_float(bits, 8, 7, true);
  case OAR_FLOAT32:
    return decode_float(bits, 8, 23, true);
  default:
    memcpy(&wide, &bits, sizeof wide);
    return wide;
  }
}

static void print_complex(oar_dtype part, const char *element) {
  uint64_t real = 0, imaginary = 0;
  memcpy(&real, element, oar_dtype_size(part));
  memcpy(&imaginary, element + oar_dtype_size(part), oar_dtype_size(part));
  printf(" %g%+gj", float_value(part, real), float_value(part, imaginary));
}

static void print_element(oar_dtype dtype, const void *element) {
  if (dtype == OAR_COMPLEX64 || dtype == OAR_COMPLEX128) {
    print_complex(dtype == OAR_COMPLEX64 ? OAR_FLOAT32 : OAR_FLOAT64, element);
    return;
  }
  uint64_t bits = 0;
  memcpy(&bits, element, oar_dtype_size(dtype));
  size_t unused_bits = 64 - 8 * oar_dtype_size(dtype);
  switch (dtype) {
  case OAR_BOOL:
    printf(" %s", bits ? "true" : "false");
    break;
  case OAR_UINT8:
  case OAR_UINT16:
  case OAR_UINT32:
  case OAR_UINT64:
    printf(" %" PRIu64, bits);
    break;
  case OAR_INT8:
  case OAR_INT16:
  case OAR_INT32:
  case OAR_INT64:
    printf(" %" PRId64, (int64_t)(bits << unused_bits) >> unused_bits);
    break;
  default:
    printf(" %g", float_value(dtype, bits));
  }
}

void print_summary(const char *name, const oar_tensor *tensor) {
  printf("%s: %s[", name, oar_dtype_name(tensor->dtype));
  for (int32_t axis = 0; axis < tensor->rank; ++axis)
    printf("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
  printf("]");
  size_t element_size = oar_dtype_size(tensor->dtype);
  size_t count = oar_tensor_bytes(tensor) / element_size;
  for (size_t i = 0; i < count && i < SHOWN_ELEMENTS; ++i)
    print_element(tensor->dtype, (const char *)tensor->data + i * element_size);
  puts(count > SHOWN_ELEMENTS ? " ..." : "");
}
