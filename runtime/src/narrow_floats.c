#include "narrow_floats.h"

#include <string.h>

/* Bits of a float32. */
static const uint32_t SIGN = 0x80000000, INFINITE = 0x7F800000, QUIET = 0x400000;
enum { MANTISSA_BITS = 23, BIAS = 127 };

/* A float with a sign and fewer exponents than float32. The last three are codes without a sign. */
typedef struct format {
  uint32_t sign_bit;
  uint32_t mantissa_bits;
  uint32_t bias;
  uint32_t largest;
  uint32_t overflow;
  uint32_t nan;
} format;

static const format FLOAT16 = {15, 10, 15, 0x7BFF, 0x7C00, 0x7FFF};
static const format E5M2 = {7, 2, 15, 0x7B, 0x7C, 0x7F};
static const format E4M3 = {7, 3, 7, 0x7E, 0x7F, 0x7F};
static const format E2M1 = {3, 1, 1, 0x7, 0x7, 0x0};

static uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* Divides by a power of two, to the nearest and on a tie to even. */
static uint32_t shift_rounding(uint32_t value, uint32_t shift) {
  return (value + (1u << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

static inline float decode(format f, uint32_t code) {
  uint32_t magnitude = code & ((1u << f.sign_bit) - 1);
  uint32_t bits =
      (magnitude << (MANTISSA_BITS - f.mantissa_bits)) + ((BIAS - f.bias) << MANTISSA_BITS);
  if (magnitude > f.largest)
    bits |= INFINITE;
  else if (magnitude >> f.mantissa_bits == 0)
    bits = bits_of((float)magnitude *
                   float_of((BIAS + 1 - f.bias - f.mantissa_bits) << MANTISSA_BITS));
  return float_of(code >> f.sign_bit << 31 | bits);
}

static inline uint32_t encode(format f, float value) {
  uint32_t bits = bits_of(value), magnitude = bits & ~SIGN, code;
  uint32_t exponent = magnitude >> MANTISSA_BITS, least_normal = BIAS + 1 - f.bias;
  uint32_t shift = MANTISSA_BITS - f.mantissa_bits;
  if (exponent >= least_normal) {
    code = shift_rounding(magnitude - ((BIAS - f.bias) << MANTISSA_BITS), shift);
  } else {
    shift += least_normal - exponent;
    code = shift > 24 ? 0 : shift_rounding((magnitude & 0x7FFFFF) | 0x800000, shift);
  }
  code = magnitude > INFINITE ? f.nan : code > f.largest ? f.overflow : code;
  return bits >> 31 << f.sign_bit | code;
}

static uint32_t encode_bfloat16(float value) {
  uint32_t bits = bits_of(value), magnitude = bits & ~SIGN;
  return (bits & SIGN) >> 16 | (magnitude > INFINITE ? 0x7FFF : shift_rounding(magnitude, 16));
}

/* E8M0 is float32's exponent alone. It has no sign and no zero, and its last code is NaN. */
static float decode_e8m0(uint32_t code) {
  return float_of(code << MANTISSA_BITS | (code == 0 || code == 0xFF ? QUIET : 0));
}

static uint32_t encode_e8m0(float value) {
  uint32_t bits = bits_of(value);
  if (bits == 0 || bits >= INFINITE)
    return 0xFF;
  return bits <= QUIET ? 0 : (bits + QUIET) >> MANTISSA_BITS;
}

#define EACH(statement)                                                                            \
  for (size_t i = 0; i < count; ++i)                                                               \
    statement;                                                                                     \
  break

void oar_widen(oar_dtype dtype, const void *narrow, size_t count, float *wide) {
  const uint16_t *halves = narrow;
  const uint8_t *bytes = narrow;
  switch (dtype) {
  case OAR_BFLOAT16:
    EACH(wide[i] = float_of((uint32_t)halves[i] << 16));
  case OAR_FLOAT16:
    EACH(wide[i] = decode(FLOAT16, halves[i]));
  case OAR_FLOAT8_E5M2:
    EACH(wide[i] = decode(E5M2, bytes[i]));
  case OAR_FLOAT8_E4M3FN:
    EACH(wide[i] = decode(E4M3, bytes[i]));
  case OAR_FLOAT4_E2M1FN:
    EACH(wide[i] = decode(E2M1, bytes[i]));
  default:
    EACH(wide[i] = decode_e8m0(bytes[i]));
  }
}

void oar_narrow(oar_dtype dtype, const float *wide, size_t count, void *narrow) {
  uint16_t *halves = narrow;
  uint8_t *bytes = narrow;
  switch (dtype) {
  case OAR_BFLOAT16:
    EACH(halves[i] = (uint16_t)encode_bfloat16(wide[i]));
  case OAR_FLOAT16:
    EACH(halves[i] = (uint16_t)encode(FLOAT16, wide[i]));
  case OAR_FLOAT8_E5M2:
    EACH(bytes[i] = (uint8_t)encode(E5M2, wide[i]));
  case OAR_FLOAT8_E4M3FN:
    EACH(bytes[i] = (uint8_t)encode(E4M3, wide[i]));
  case OAR_FLOAT4_E2M1FN:
    EACH(bytes[i] = (uint8_t)encode(E2M1, wide[i]));
  default:
    EACH(bytes[i] = (uint8_t)encode_e8m0(wide[i]));
  }
}
