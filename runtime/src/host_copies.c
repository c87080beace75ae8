#include "host_copies.h"

/* The host's side must be memory that the device has given, and not the caller's or a file's. */
static bool crosses(const oar_step *copy) {
  const oar_buffer *on_host = &copy->buffers[copy->buffers[0].side != OAR_ON_HOST];
  return copy->buffers[0].side != copy->buffers[1].side &&
         (on_host->space == OAR_ARENA || on_host->space == OAR_STATE);
}

void oar_match_copies(oar_reader *reader, oar_entry_point *entry) {
  /* By ticket, the copy that is under way. */
  const oar_step **holders = oar_reader_allocate(reader, entry->step_count + 1, sizeof *holders);
  size_t under_way = 0;
  for (size_t i = 0; i < entry->step_count && reader->status == OAR_OK; ++i) {
    oar_step *step = &entry->steps[i], *awaited = &entry->steps[step->awaited];
    if (step->kind == OAR_COPY && step->is_overlapped) {
      oar_require(reader, crosses(step),
                  "an overlapped copy is not between the device and the host's arena or state");
      while (holders[step->ticket])
        ++step->ticket;
      holders[step->ticket] = step;
      ++under_way;
    } else if (step->kind == OAR_WAIT && awaited->kind == OAR_COPY && awaited->is_overlapped) {
      oar_require(reader, holders[awaited->ticket] == awaited, "a wait names no copy under way");
      holders[awaited->ticket] = NULL;
      step->kind = OAR_COPY_WAIT;
      --under_way;
    }
  }
  oar_require(reader, under_way == 0, "nothing waits for an overlapped copy");
}

oar_device_status oar_overlap_copy(const oar_driver *driver, oar_device_queue *queue,
                                   const oar_step *copy, const oar_device_buffer *buffers,
                                   bool waits, oar_device_error *error) {
  bool is_upload = copy->buffers[0].side == OAR_ON_HOST;
  const oar_device_buffer *on_host = &buffers[!is_upload];
  oar_device_host_copy described = {.struct_size = sizeof described,
                                    .ticket = copy->ticket,
                                    .is_upload = is_upload,
                                    .buffer = buffers[is_upload],
                                    .host = (char *)on_host->memory + on_host->offset};
  return (waits ? driver->host_copies->wait : driver->host_copies->start)(queue, &described, error);
}
