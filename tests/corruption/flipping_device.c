/* Wraps the cpu device as one with its own memory, so that each collective's result is uploaded
 * from a buffer of the runtime. On request it flips a bit there, as a bad link would have. */

#include "oarlock_device.h"

static const oar_device_api *inner;
static oar_device_api outer;
static int64_t uploads, chosen = -1;
static size_t chosen_bit;

static oar_device_status upload(oar_device_queue *queue, const void *source,
                                const oar_device_buffer *destination, oar_device_error *error) {
  if (uploads++ == chosen)
    ((unsigned char *)source)[chosen_bit / 8 % destination->size] ^= 1u << chosen_bit % 8;
  return inner->upload(queue, source, destination, error);
}

void wrap(const oar_device_api *api) {
  outer = *(inner = api);
  outer.flags = 0;
  outer.extensions = NULL;
  outer.upload = upload;
}

/* Counted from now, and none if negative. Returns the number of uploads since it was last called.
 */
int64_t flip_in_upload(int64_t number, size_t bit) {
  int64_t count = uploads;
  uploads = 0, chosen = number, chosen_bit = bit;
  return count;
}

const oar_device_api *oar_device_plugin(void) { return &outer; }
