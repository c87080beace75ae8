/* Copies between the device and the host that run beside the other steps, if the device can. */

#ifndef OAR_HOST_COPIES_H
#define OAR_HOST_COPIES_H

#include "driver.h"
#include "plan.h"

/* Checks that each overlapped copy has one wait, which becomes an OAR_COPY_WAIT. */
void oar_match_copies(oar_reader *reader, oar_entry_point *entry);

/* Starts an overlapped copy or waits for it. `buffers` are its source and its destination. */
oar_device_status oar_overlap_copy(const oar_driver *driver, oar_device_queue *queue,
                                   const oar_step *copy, const oar_device_buffer *buffers,
                                   bool waits, oar_device_error *error);

#endif
