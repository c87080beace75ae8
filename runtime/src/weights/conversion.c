#include "weights/conversion.h"

#include <string.h>

#include "dtype.h"
#include "error.h"

enum { CHUNK_ELEMENTS = 8192 };

/* Bits of a float32. */
static const uint32_t SIGN = 0x80000000, INFINITE = 0x7F800000;
/* float16's least normal number, and the difference between the two exponents' biases. */
static const uint32_t LEAST_NORMAL_HALF = 113u << 23, BIAS_GAP = 112u << 23;

static bool is_convertible(oar_dtype dtype) {
  return dtype == OAR_FLOAT32 || dtype == OAR_BFLOAT16 || dtype == OAR_FLOAT16;
}

/* The 4-bit float of safetensors is packed, so codes that take a byte each are stored as bytes. */
static bool is_same_in_bytes(oar_dtype stored, oar_dtype wanted) {
  return stored == wanted || (stored == OAR_UINT8 && wanted == OAR_FLOAT4_E2M1FN);
}

bool oar_can_convert(oar_dtype stored, oar_dtype wanted) {
  return is_same_in_bytes(stored, wanted) || (is_convertible(stored) && is_convertible(wanted));
}

static uint32_t widen_half(uint16_t half) {
  uint32_t magnitude = half & 0x7FFFu, bits = (magnitude << 13) + BIAS_GAP;
  if (magnitude >= 0x7C00) {
    bits |= INFINITE;
  } else if (magnitude < 0x400) {
    float small = (float)magnitude * 0x1p-24f;
    memcpy(&bits, &small, sizeof bits);
  }
  return (uint32_t)(half & 0x8000u) << 16 | bits;
}

/* Divides by a power of two, to the nearest and on a tie to even. */
static uint32_t shift_rounding(uint32_t value, uint32_t shift) {
  return (value + (1u << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

/* Takes a finite float32 without its sign. */
static uint32_t round_to_half(uint32_t magnitude) {
  if (magnitude >= LEAST_NORMAL_HALF)
    return shift_rounding(magnitude - BIAS_GAP, 13);
  uint32_t shift = 126 - (magnitude >> 23);
  return shift > 24 ? 0 : shift_rounding((magnitude & 0x7FFFFF) | 0x800000, shift);
}

/* Returns false if a finite value is out of range. */
static bool narrow(const uint32_t *wide, size_t count, oar_dtype dtype, uint16_t *narrowed) {
  const bool is_half = dtype == OAR_FLOAT16;
  const uint32_t infinite = is_half ? 0x7C00 : 0x7F80;
  bool overflows = false;
  for (size_t i = 0; i < count; ++i) {
    uint32_t magnitude = wide[i] & ~SIGN;
    uint32_t rounded = is_half ? round_to_half(magnitude) : shift_rounding(magnitude, 16);
    overflows |= magnitude < INFINITE && rounded >= infinite;
    rounded = magnitude > INFINITE ? 0x7FFF : magnitude == INFINITE ? infinite : rounded;
    narrowed[i] = (uint16_t)((wide[i] & SIGN) >> 16 | rounded);
  }
  return !overflows;
}

static oar_status read_wide(const oar_stored_tensor *tensor, size_t start, size_t count,
                            uint32_t *wide, oar_error *error) {
  if (tensor->dtype == OAR_FLOAT32)
    return oar_read_stored(tensor, 4 * start, 4 * count, wide, error);
  uint16_t stored[CHUNK_ELEMENTS];
  OAR_TRY(oar_read_stored(tensor, 2 * start, 2 * count, stored, error));
  if (tensor->dtype == OAR_BFLOAT16)
    for (size_t i = 0; i < count; ++i)
      wide[i] = (uint32_t)stored[i] << 16;
  else
    for (size_t i = 0; i < count; ++i)
      wide[i] = widen_half(stored[i]);
  return OAR_OK;
}

oar_status oar_read_elements(const oar_stored_tensor *tensor, size_t start, size_t count,
                             oar_dtype dtype, void *destination, oar_error *error) {
  size_t element = oar_dtype_size(dtype);
  if (is_same_in_bytes(tensor->dtype, dtype))
    return oar_read_stored(tensor, start * element, count * element, destination, error);
  for (size_t done = 0; done < count; done += CHUNK_ELEMENTS) {
    size_t length = count - done < CHUNK_ELEMENTS ? count - done : CHUNK_ELEMENTS;
    void *place = (char *)destination + done * element;
    uint32_t wide[CHUNK_ELEMENTS];
    OAR_TRY(read_wide(tensor, start + done, length, dtype == OAR_FLOAT32 ? place : wide, error));
    if (dtype != OAR_FLOAT32 && !narrow(wide, length, dtype, place))
      return oar_fail(error, OAR_INVALID_ARGUMENT, "the weight %.150s has a value too large for %s",
                      tensor->name, oar_dtype_name(dtype));
  }
  return OAR_OK;
}
