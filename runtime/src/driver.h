/* The runtime's side of the device ABI: an open device, and memory on it. */

#ifndef OAR_DRIVER_H
#define OAR_DRIVER_H

#include "oarlock.h"
#include "oarlock_device.h"

typedef struct oar_driver {
  const oar_device_api *api;
  /* NULL when the device cannot time launches. */
  const oar_device_timing *timing;
  /* NULL when the device takes no tensors that are already on it. */
  const oar_device_borrowing *borrowing;
  /* NULL when collectives go through the host. */
  const oar_device_collectives *collectives;
  /* NULL when it cannot tell how much memory is free. */
  const oar_device_memory *memory;
  /* NULL when uploads and downloads are in order with the kernels. */
  const oar_device_host_copies *host_copies;
  /* For the host's side of a model: the device whose `host_copies` give its memory, or NULL. */
  const struct oar_driver *lender;
  bool uses_host_memory;
  /* Which of its kind the device is. */
  int32_t index;
  /* The application gave that number. */
  bool is_chosen;
  bool is_open;
  oar_device *device;
} oar_driver;

/* Writes the absolute path of the installed plug-in for a device that is not built in. */
typedef oar_status oar_library_finder(const char *name, char *path, size_t capacity,
                                      oar_error *error);

/* Only the Python module sets it, since only Python knows which packages are installed. */
extern oar_library_finder *oar_find_device_library;

/* The first half of `oar_driver_open`: it fills in the tables. One of the names may be NULL. */
oar_status oar_driver_find(const char *choice, const char *needed, oar_driver *driver,
                           oar_error *error);

/* Opens the device that `choice` names, which must be the one called `needed`. `driver` starts
 * zeroed, and must be closed whatever the status. If `choice` has no number, it is the device
 * `preferred`, or else the only one. */
oar_status oar_driver_open(const char *choice, const char *needed, int32_t threads,
                           int32_t preferred, oar_driver *driver, oar_error *error);

void oar_driver_close(oar_driver *driver);

/* Turns the outcome of a device's function into the application's. */
oar_status oar_device_outcome(oar_device_status status, const oar_device_error *cause,
                              oar_error *error);

/* Memory that only grows, and loses its contents when it does. */
typedef struct oar_block {
  void *memory;
  size_t capacity;
} oar_block;

oar_status oar_reserve_on_host(oar_block *block, size_t size, oar_error *error);
void oar_release_on_host(oar_block *block);

oar_status oar_reserve_on_device(const oar_driver *driver, oar_block *block, size_t size,
                                 oar_error *error);
void oar_release_on_device(const oar_driver *driver, oar_block *block);

/* Reserves the block and queues a copy into it. `source` must last until the queue is finished. */
oar_status oar_upload(const oar_driver *driver, oar_device_queue *queue, const void *source,
                      size_t size, oar_block *block, oar_error *error);

/* Leaves `queue` as it was if it fails. */
oar_status oar_create_queue(const oar_driver *driver, oar_device_queue **queue, oar_error *error);

/* Synchronizes, and returns the earlier of `status` and any failure in doing so. */
oar_status oar_finish_queue(const oar_driver *driver, oar_device_queue *queue, oar_status status,
                            oar_device_fault *fault, oar_error *error);

#endif
