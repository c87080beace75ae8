/* Finds a device's table, built in or in a plug-in, and checks it. */

#include <dlfcn.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/device.h"
#include "cuda/device.h"
#include "driver.h"
#include "error.h"
#include "simt/device.h"

/* Version 1.0's sizes are the minimum for ever. A later field needs its own check of the size. */
#define SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof((type *)NULL)->field)
static const size_t API_SIZE = SIZE_THROUGH(oar_device_api, synchronize);
static const size_t TIMING_SIZE = SIZE_THROUGH(oar_device_timing, timed_launch);
static const size_t BORROWING_SIZE = SIZE_THROUGH(oar_device_borrowing, copy_strided);
static const size_t COLLECTIVES_SIZE = SIZE_THROUGH(oar_device_collectives, query);
static const size_t MEMORY_SIZE = SIZE_THROUGH(oar_device_memory, free_bytes);
static const size_t HOST_COPIES_SIZE = SIZE_THROUGH(oar_device_host_copies, wait);

enum { MOST_EXTENSIONS = 1024, MOST_DIGITS = 9 };

static const oar_device_api *const BUILT_IN_DEVICES[] = {&oar_cpu_device, &oar_cuda_device,
                                                         &oar_simt_device};

oar_library_finder *oar_find_device_library;

#define REQUIRE(table, field)                                                                      \
  if (!(table)->field)                                                                             \
  return #field

static const char *missing_in_api(const oar_device_api *api) {
  REQUIRE(api, name);
  REQUIRE(api, open);
  REQUIRE(api, close);
  REQUIRE(api, load_program);
  REQUIRE(api, unload_program);
  REQUIRE(api, allocate);
  REQUIRE(api, deallocate);
  REQUIRE(api, create_queue);
  REQUIRE(api, destroy_queue);
  REQUIRE(api, launch);
  REQUIRE(api, copy);
  REQUIRE(api, upload);
  REQUIRE(api, download);
  REQUIRE(api, synchronize);
  return NULL;
}

static const char *missing_in_timing(const void *extension) {
  const oar_device_timing *table = extension;
  REQUIRE(table, timed_launch);
  return NULL;
}

static const char *missing_in_borrowing(const void *extension) {
  const oar_device_borrowing *table = extension;
  REQUIRE(table, alignment);
  REQUIRE(table, borrow);
  REQUIRE(table, copy_strided);
  return NULL;
}

static const char *missing_in_collectives(const void *extension) {
  const oar_device_collectives *table = extension;
  REQUIRE(table, prepare);
  REQUIRE(table, get_unique_id);
  REQUIRE(table, create_communicator);
  REQUIRE(table, check_communicator);
  REQUIRE(table, abort_communicator);
  REQUIRE(table, destroy_communicator);
  REQUIRE(table, can_reduce);
  REQUIRE(table, submit);
  REQUIRE(table, wait);
  REQUIRE(table, query);
  return NULL;
}

static const char *missing_in_memory(const void *extension) {
  const oar_device_memory *table = extension;
  REQUIRE(table, page_bytes);
  REQUIRE(table, free_bytes);
  return NULL;
}

static const char *missing_in_host_copies(const void *extension) {
  const oar_device_host_copies *table = extension;
  REQUIRE(table, allocate_on_host);
  REQUIRE(table, deallocate_on_host);
  REQUIRE(table, start);
  REQUIRE(table, wait);
  return NULL;
}

static oar_status check_extension(const oar_device_api *api, const oar_device_extension *link,
                                  const char *kind, size_t size,
                                  const char *(*missing_in)(const void *), oar_error *error) {
  const char *missing = link->struct_size < size ? "struct_size" : missing_in(link);
  if (!missing)
    return OAR_OK;
  return oar_fail(error, OAR_DEVICE_ERROR,
                  "the device '%s' has an incomplete table of %s: its '%s' is %s", api->name, kind,
                  missing, link->struct_size < size ? "too small" : "not set");
}

static oar_status read_extensions(oar_driver *driver, oar_error *error) {
  const oar_device_api *api = driver->api;
  int count = 0;
  for (const oar_device_extension *link = api->extensions; link; link = link->next) {
    if (++count > MOST_EXTENSIONS)
      return oar_fail(error, OAR_DEVICE_ERROR, "the extensions of the device '%s' never end",
                      api->name);
    if (link->type == OAR_DEVICE_EXTENSION_TIMING && !driver->timing) {
      OAR_TRY(check_extension(api, link, "timing", TIMING_SIZE, missing_in_timing, error));
      driver->timing = (const void *)link;
    } else if (link->type == OAR_DEVICE_EXTENSION_BORROWING && !driver->borrowing) {
      OAR_TRY(check_extension(api, link, "borrowing", BORROWING_SIZE, missing_in_borrowing, error));
      driver->borrowing = (const void *)link;
    } else if (link->type == OAR_DEVICE_EXTENSION_COLLECTIVES && !driver->collectives) {
      OAR_TRY(check_extension(api, link, "collectives", COLLECTIVES_SIZE, missing_in_collectives,
                              error));
      driver->collectives = (const void *)link;
    } else if (link->type == OAR_DEVICE_EXTENSION_MEMORY && !driver->memory) {
      OAR_TRY(check_extension(api, link, "memory", MEMORY_SIZE, missing_in_memory, error));
      driver->memory = (const void *)link;
    } else if (link->type == OAR_DEVICE_EXTENSION_HOST_COPIES && !driver->host_copies) {
      OAR_TRY(check_extension(api, link, "host copies", HOST_COPIES_SIZE, missing_in_host_copies,
                              error));
      driver->host_copies = (const void *)link;
    }
  }
  return OAR_OK;
}

static oar_status check_table(const oar_device_api *api, const char *path, oar_error *error) {
  if (!api)
    return oar_fail(error, OAR_DEVICE_ERROR, "the device plug-in %s returns no table", path);
  if (api->abi_major != OAR_DEVICE_ABI_MAJOR)
    return oar_fail(error, OAR_UNSUPPORTED,
                    "the device plug-in %s has ABI version %" PRIu32
                    ", but this runtime has version %d",
                    path, api->abi_major, OAR_DEVICE_ABI_MAJOR);
  if (api->struct_size < API_SIZE)
    return oar_fail(error, OAR_DEVICE_ERROR,
                    "the device plug-in %s has an incomplete table: its struct_size is %zu, and "
                    "version 1.0 has %zu bytes",
                    path, api->struct_size, API_SIZE);
  const char *missing = missing_in_api(api);
  if (missing)
    return oar_fail(error, OAR_DEVICE_ERROR,
                    "the device plug-in %s has an incomplete table: its '%s' is not set", path,
                    missing);
  return OAR_OK;
}

/* `path` has a slash, so nothing is searched. The library is never unloaded, since a vendor's
 * driver may keep threads and exit handlers. */
static oar_status load_plugin(const char *path, oar_driver *driver, oar_error *error) {
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void *symbol = library ? dlsym(library, "oar_device_plugin") : NULL;
  if (!symbol)
    return oar_fail(error, OAR_DEVICE_ERROR, "the device plug-in cannot be used: %s", dlerror());
  const oar_device_api *api = ((const oar_device_api *(*)(void))symbol)();
  OAR_TRY(check_table(api, path, error));
  driver->api = api;
  return OAR_OK;
}

static oar_status find_by_name(const char *name, oar_driver *driver, oar_error *error) {
  for (size_t i = 0; i < sizeof BUILT_IN_DEVICES / sizeof *BUILT_IN_DEVICES; ++i)
    if (strcmp(name, BUILT_IN_DEVICES[i]->name) == 0) {
      driver->api = BUILT_IN_DEVICES[i];
      return OAR_OK;
    }
  if (!oar_find_device_library)
    return oar_fail(error, OAR_UNSUPPORTED,
                    "this runtime has no device '%.100s'; give the path of its plug-in, with a "
                    "slash in it, as the device",
                    name);
  char path[PATH_MAX];
  OAR_TRY(oar_find_device_library(name, path, sizeof path, error));
  return load_plugin(path, driver, error);
}

/* `choice` is a name or a path, and then perhaps a colon and a number. */
static oar_status find_choice(const char *choice, oar_driver *driver, oar_error *error) {
  bool is_path = strchr(choice, '/');
  const char *colon = is_path ? strrchr(choice, ':') : strchr(choice, ':');
  size_t digits = colon ? strspn(colon + 1, "0123456789") : 0;
  driver->is_chosen = digits > 0 && digits <= MOST_DIGITS && colon[1 + digits] == 0;
  if (is_path && !driver->is_chosen)
    colon = NULL;
  char stem[PATH_MAX];
  size_t length = colon ? (size_t)(colon - choice) : strlen(choice);
  if (length >= sizeof stem)
    return oar_fail(error, OAR_INVALID_ARGUMENT, "the device '%.100s...' is too long", choice);
  snprintf(stem, sizeof stem, "%.*s", (int)length, choice);

  OAR_TRY(is_path ? load_plugin(stem, driver, error) : find_by_name(stem, driver, error));
  if (colon && !driver->is_chosen)
    return oar_fail(error, OAR_INVALID_ARGUMENT,
                    "the device must be '%s', or '%s:' and a number, not '%.100s'", stem, stem,
                    choice);
  driver->index = colon ? atoi(colon + 1) : 0;
  if (driver->index > 0 && !(driver->api->flags & OAR_DEVICE_IS_NUMBERED))
    return oar_fail(error, OAR_INVALID_ARGUMENT, "there is no device '%s', only '%s'", choice,
                    stem);
  return OAR_OK;
}

oar_status oar_driver_find(const char *choice, const char *needed, oar_driver *driver,
                           oar_error *error) {
  /* Only the application names a library, never the artifact. */
  OAR_TRY(choice ? find_choice(choice, driver, error) : find_by_name(needed, driver, error));
  if (needed && strcmp(driver->api->name, needed) != 0)
    return oar_fail(error, OAR_UNSUPPORTED, "the artifact is for the device '%s', not for '%s'",
                    needed, driver->api->name);
  driver->uses_host_memory = driver->api->flags & OAR_DEVICE_USES_HOST_MEMORY;
  return read_extensions(driver, error);
}
