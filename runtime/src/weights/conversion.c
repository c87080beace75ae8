#include "weights/conversion.h"

#include <math.h>

#include "dtype.h"
#include "error.h"
#include "narrow_floats.h"

enum { CHUNK_ELEMENTS = 8192 };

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

/* Returns false if a finite value is out of range. */
static bool narrow(const float *wide, size_t count, oar_dtype dtype, uint16_t *narrowed) {
  const unsigned infinite = dtype == OAR_FLOAT16 ? 0x7C00 : 0x7F80;
  oar_narrow(dtype, wide, count, narrowed);
  bool overflows = false;
  for (size_t i = 0; i < count; ++i)
    overflows |= (narrowed[i] & 0x7FFFu) == infinite && !isinf(wide[i]);
  return !overflows;
}

static oar_status read_wide(const oar_stored_tensor *tensor, size_t start, size_t count,
                            float *wide, oar_error *error) {
  if (tensor->dtype == OAR_FLOAT32)
    return oar_read_stored(tensor, 4 * start, 4 * count, wide, error);
  uint16_t stored[CHUNK_ELEMENTS];
  OAR_TRY(oar_read_stored(tensor, 2 * start, 2 * count, stored, error));
  oar_widen(tensor->dtype, stored, count, wide);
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
    float wide[CHUNK_ELEMENTS];
    OAR_TRY(read_wide(tensor, start + done, length, dtype == OAR_FLOAT32 ? place : wide, error));
    if (dtype != OAR_FLOAT32 && !narrow(wide, length, dtype, place))
      return oar_fail(error, OAR_INVALID_ARGUMENT, "the weight %.150s has a value too large for %s",
                      tensor->name, oar_dtype_name(dtype));
  }
  return OAR_OK;
}
