#include "driver.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/device.h"
#include "cuda/device.h"
#include "error.h"
#include "simt/device.h"

static const oar_device_api *const BUILT_IN_DEVICES[] = {&oar_cpu_device, &oar_cuda_device,
                                                         &oar_simt_device};

static oar_status find_built_in(const char *name, oar_driver *driver, oar_error *error) {
  for (size_t i = 0; i < sizeof BUILT_IN_DEVICES / sizeof *BUILT_IN_DEVICES; ++i)
    if (strcmp(name, BUILT_IN_DEVICES[i]->name) == 0) {
      driver->api = BUILT_IN_DEVICES[i];
      return OAR_OK;
    }
  return oar_fail(error, OAR_UNSUPPORTED, "this runtime has no device '%s'", name);
}

/* `choice` is "name" or "name:number". */
static oar_status choose_built_in(const char *choice, oar_driver *driver, oar_error *error) {
  const char *colon = strchr(choice, ':');
  if (!colon)
    return find_built_in(choice, driver, error);
  char name[64];
  snprintf(name, sizeof name, "%.*s", (int)(colon - choice), choice);
  OAR_TRY(find_built_in(name, driver, error));
  size_t digits = strspn(colon + 1, "0123456789");
  if (digits == 0 || digits > 9 || colon[1 + digits] != 0)
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "the device must be '%s', or '%s:' and a number, not '%.100s'", name, name,
                    choice);
  driver->index = atoi(colon + 1);
  if (driver->index > 0 && !(driver->api->flags & OAR_DEVICE_IS_NUMBERED))
    return oar_fail(error, OAR_INVALID_ARGUMENT, "there is no device '%s', only '%s'", choice,
                    name);
  return OAR_OK;
}

static bool is_complete(const oar_device_api *api) {
  return api->struct_size >= sizeof *api && api->name && api->open && api->close &&
         api->load_program && api->unload_program && api->allocate && api->deallocate &&
         api->create_queue && api->destroy_queue && api->launch && api->copy && api->upload &&
         api->download && api->synchronize;
}

static oar_status load_plugin(const char *path, oar_driver *driver, oar_error *error) {
  driver->library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void *symbol = driver->library ? dlsym(driver->library, "oar_device_plugin") : NULL;
  if (!symbol)
    return oar_fail(error, OAR_DEVICE_ERROR, "the device plug-in cannot be used: %s", dlerror());
  const oar_device_api *api = ((const oar_device_api *(*)(void))symbol)();
  if (api && api->abi_major != OAR_DEVICE_ABI_MAJOR)
    return oar_fail(error, OAR_UNSUPPORTED,
                    "the device plug-in %s has ABI version %" PRIu32
                    ", but this runtime has version %d",
                    path, api->abi_major, OAR_DEVICE_ABI_MAJOR);
  if (!api || !is_complete(api))
    return oar_fail(error, OAR_DEVICE_ERROR, "the device plug-in %s has an incomplete table", path);
  driver->api = api;
  return OAR_OK;
}

static const void *find_extension(const oar_device_api *api, uint32_t type, size_t struct_size) {
  for (const oar_device_extension *link = api->extensions; link; link = link->next)
    if (link->type == type && link->struct_size >= struct_size)
      return link;
  return NULL;
}

static bool has_all_collectives(const oar_device_collectives *table) {
  return table->prepare && table->get_unique_id && table->create_communicator &&
         table->check_communicator && table->abort_communicator && table->destroy_communicator &&
         table->can_reduce && table->submit && table->wait && table->query;
}

static oar_status open_index(oar_driver *driver, int32_t threads, int32_t index, oar_error *error) {
  oar_device_options options = {.struct_size = sizeof options, .threads = threads, .index = index};
  oar_device_error cause;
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
  /* Only the application names a library, never the artifact. */
  if (choice && strchr(choice, '/'))
    OAR_TRY(load_plugin(choice, driver, error));
  else if (choice)
    OAR_TRY(choose_built_in(choice, driver, error));
  else
    OAR_TRY(find_built_in(needed, driver, error));
  const oar_device_api *api = driver->api;
  if (strcmp(api->name, needed) != 0)
    return oar_fail(error, OAR_UNSUPPORTED, "the artifact is for the device '%s', not for '%s'",
                    needed, api->name);
  driver->timing = find_extension(api, OAR_DEVICE_EXTENSION_TIMING, sizeof *driver->timing);
  driver->borrowing =
      find_extension(api, OAR_DEVICE_EXTENSION_BORROWING, sizeof *driver->borrowing);
  driver->uses_host_memory = api->flags & OAR_DEVICE_USES_HOST_MEMORY;
  driver->collectives =
      find_extension(api, OAR_DEVICE_EXTENSION_COLLECTIVES, sizeof *driver->collectives);
  if (driver->collectives && !has_all_collectives(driver->collectives))
    return oar_fail(error, OAR_DEVICE_ERROR,
                    "the device '%s' has an incomplete table of collectives", api->name);

  bool is_chosen = choice && !driver->library && strchr(choice, ':');
  if (is_chosen || !(api->flags & OAR_DEVICE_IS_NUMBERED))
    return open_index(driver, threads, driver->index, error);
  return open_preferred(driver, threads, preferred, error);
}

void oar_driver_close(oar_driver *driver) {
  if (driver->is_open)
    driver->api->close(driver->device);
  if (driver->library)
    dlclose(driver->library);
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
  OAR_TRY(oar_device_outcome(driver->api->allocate(driver->device, size, &block->memory, &cause),
                             &cause, error));
  block->capacity = size;
  return OAR_OK;
}

void oar_release_on_device(const oar_driver *driver, oar_block *block) {
  if (block->capacity > 0)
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

oar_status oar_finish_queue(const oar_driver *driver, oar_device_queue *queue, oar_status status,
                            oar_device_fault *fault, oar_error *error) {
  oar_device_error cause;
  oar_device_status waited = driver->api->synchronize(queue, fault, &cause);
  return status != OAR_OK ? status : oar_device_outcome(waited, &cause, error);
}
