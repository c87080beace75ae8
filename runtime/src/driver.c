#include "driver.h"

#include <stdlib.h>
#include <string.h>

#include "error.h"

static oar_status open_index(oar_driver *driver, int32_t threads, int32_t index, oar_error *error) {
  oar_device_options options = {.struct_size = sizeof options, .threads = threads, .index = index};
  oar_device_error cause = {"the device cannot be opened, and does not say why"};
  OAR_TRY(oar_device_outcome(driver->api->open(&options, &driver->device, &cause), &cause, error));
  driver->index = index;
  driver->is_open = true;
  return OAR_OK;
}

/* A launcher may show each rank only its own device. */
static oar_status open_preferred(oar_driver *driver, int32_t threads, int32_t preferred,
                                 oar_error *error) {
  oar_status status = open_index(driver, threads, preferred, error);
  if (status != OAR_UNSUPPORTED || preferred == 0)
    return status;
  bool has_several = open_index(driver, threads, 1, NULL) == OAR_OK;
  return has_several ? status : open_index(driver, threads, 0, error);
}

oar_status oar_driver_open(const char *choice, const char *needed, int32_t threads,
                           int32_t preferred, oar_driver *driver, oar_error *error) {
  OAR_TRY(oar_driver_find(choice, needed, driver, error));
  if (driver->is_chosen || !(driver->api->flags & OAR_DEVICE_IS_NUMBERED))
    return open_index(driver, threads, driver->index, error);
  return open_preferred(driver, threads, preferred, error);
}

void oar_driver_close(oar_driver *driver) {
  if (driver->is_open)
    driver->api->close(driver->device);
}

oar_status oar_device_outcome(oar_device_status status, const oar_device_error *cause,
                              oar_error *error) {
  if (status == OAR_DEVICE_OK)
    return OAR_OK;
  oar_status translated = status == OAR_DEVICE_UNSUPPORTED     ? OAR_UNSUPPORTED
                          : status == OAR_DEVICE_OUT_OF_MEMORY ? OAR_OUT_OF_MEMORY
                                                               : OAR_DEVICE_ERROR;
  return oar_fail(error, translated, "%.*s", (int)sizeof cause->message, cause->message);
}

oar_status oar_reserve_on_host(oar_block *block, size_t size, oar_error *error) {
  if (size <= block->capacity)
    return OAR_OK;
  oar_release_on_host(block);
  if (posix_memalign(&block->memory, 64, size) != 0)
    return oar_fail(error, OAR_OUT_OF_MEMORY, "out of memory: cannot allocate %zu bytes", size);
  block->capacity = size;
  return OAR_OK;
}

void oar_release_on_host(oar_block *block) {
  if (block->capacity > 0)
    free(block->memory);
  *block = (oar_block){0};
}

oar_status oar_reserve_on_device(const oar_driver *driver, oar_block *block, size_t size,
                                 oar_error *error) {
  if (size <= block->capacity)
    return OAR_OK;
  oar_release_on_device(driver, block);
  oar_device_error cause;
  const oar_driver *lender = driver->lender;
  OAR_TRY(oar_device_outcome(
      lender ? lender->host_copies->allocate_on_host(lender->device, size, &block->memory, &cause)
             : driver->api->allocate(driver->device, size, &block->memory, &cause),
      &cause, error));
  block->capacity = size;
  return OAR_OK;
}

void oar_release_on_device(const oar_driver *driver, oar_block *block) {
  if (block->capacity > 0 && driver->lender)
    driver->lender->host_copies->deallocate_on_host(driver->lender->device, block->memory);
  else if (block->capacity > 0)
    driver->api->deallocate(driver->device, block->memory);
  *block = (oar_block){0};
}

oar_status oar_upload(const oar_driver *driver, oar_device_queue *queue, const void *source,
                      size_t size, oar_block *block, oar_error *error) {
  if (size == 0)
    return OAR_OK;
  OAR_TRY(oar_reserve_on_device(driver, block, size, error));
  oar_device_buffer destination = {block->memory, 0, size};
  oar_device_error cause;
  return oar_device_outcome(driver->api->upload(queue, source, &destination, &cause), &cause,
                            error);
}

oar_status oar_create_queue(const oar_driver *driver, oar_device_queue **queue, oar_error *error) {
  oar_device_queue *created;
  oar_device_error cause = {""};
  OAR_TRY(oar_device_outcome(driver->api->create_queue(driver->device, &created, &cause), &cause,
                             error));
  *queue = created;
  return OAR_OK;
}

oar_status oar_finish_queue(const oar_driver *driver, oar_device_queue *queue, oar_status status,
                            oar_device_fault *fault, oar_error *error) {
  oar_device_error cause;
  oar_device_status waited = driver->api->synchronize(queue, fault, &cause);
  return status != OAR_OK ? status : oar_device_outcome(waited, &cause, error);
}
