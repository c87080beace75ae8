#include "npz.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "atomic_file.h"
#include "error.h"
#include "npy.h"
#include "zip.h"

static const char SUFFIX[] = ".npy";

/* Privately and writably, since a model may write to its inputs. */
static oar_status map_file(const char *path, npz_inputs *inputs, oar_error *error) {
  int descriptor = open(path, O_RDONLY | O_NONBLOCK);
  if (descriptor < 0)
    return oar_fail(error, OAR_IO_ERROR, "%s", strerror(errno));
  struct stat file;
  oar_status status = OAR_OK;
  if (fstat(descriptor, &file) != 0 || !S_ISREG(file.st_mode) || file.st_size == 0) {
    status = oar_fail(error, OAR_IO_ERROR, "it is empty, or not a regular file");
  } else {
    size_t size = (size_t)file.st_size;
    void *mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, descriptor, 0);
    if (mapping == MAP_FAILED)
      status = oar_fail(error, OAR_IO_ERROR, "%s", strerror(errno));
    else
      *inputs = (npz_inputs){.file = mapping, .file_size = size};
  }
  close(descriptor);
  return status;
}

static oar_status find_input(const oar_entry_point *entry, const zip_member *member, size_t *index,
                             oar_error *error) {
  size_t length = member->name_length, suffix_length = strlen(SUFFIX);
  if (length >= suffix_length &&
      memcmp(member->name + length - suffix_length, SUFFIX, suffix_length) == 0)
    length -= suffix_length;
  char known[512] = "";
  for (*index = 0; *index < oar_input_count(entry); ++*index) {
    const char *name = oar_input_info(entry, *index)->name;
    if (strlen(name) == length && memcmp(name, member->name, length) == 0)
      return OAR_OK;
    size_t used = strlen(known);
    snprintf(known + used, sizeof known - used, "%s%s", used ? ", " : "", name);
  }
  return oar_fail(error, OAR_INVALID_ARGUMENT, "the model has no input '%.*s'; its inputs are: %s",
                  (int)length, member->name, *known ? known : "none");
}

static oar_status read_inputs(const char *path, const oar_entry_point *entry, npz_inputs *inputs,
                              oar_tensor *tensors, oar_error *error) {
  OAR_TRY(map_file(path, inputs, error));
  inputs->strides = calloc(oar_input_count(entry) + 1, sizeof *inputs->strides);
  if (!inputs->strides)
    return oar_fail_to_allocate(error);
  zip_reader reader;
  OAR_TRY(zip_open(inputs->file, inputs->file_size, &reader, error));
  while (reader.members_left > 0) {
    zip_member member;
    size_t i;
    OAR_TRY(zip_next(&reader, &member, error));
    OAR_TRY(find_input(entry, &member, &i, error));
    OAR_TRY(npy_view(member.data, member.size, oar_input_info(entry, i), &tensors[i],
                     inputs->strides[i], error));
  }
  return OAR_OK;
}

oar_status npz_read_inputs(const char *path, const oar_entry_point *entry, npz_inputs *inputs,
                           oar_tensor *tensors, oar_error *error) {
  oar_error cause;
  oar_status status = read_inputs(path, entry, inputs, tensors, &cause);
  return status == OAR_OK ? OAR_OK
                          : oar_fail(error, status, "cannot use %.400s: %s", path, cause.message);
}

void npz_close_inputs(npz_inputs *inputs) {
  if (inputs->file)
    munmap(inputs->file, inputs->file_size);
  free(inputs->strides);
}

static oar_status write_archive(const char *path, zip_entry *entries, size_t count,
                                oar_error *error) {
  atomic_file file;
  OAR_TRY(atomic_file_open(path, &file, error));
  zip_write(file.stream, entries, count);
  return atomic_file_finish(&file, error);
}

oar_status npz_write_outputs(const char *path, const oar_entry_point *entry,
                             const oar_tensor *tensors, oar_error *error) {
  size_t count = oar_output_count(entry);
  zip_entry *entries = calloc(count + 1, sizeof *entries);
  npy_header *headers = calloc(count + 1, sizeof *headers);
  oar_status status = entries && headers ? OAR_OK : oar_fail_to_allocate(error);
  for (size_t i = 0; i < count && status == OAR_OK; ++i)
    entries[i] = (zip_entry){.stem = oar_output_info(entry, i)->name,
                             .suffix = SUFFIX,
                             .head = &headers[i],
                             .head_size = npy_describe(&tensors[i], &headers[i]),
                             .body = tensors[i].data,
                             .body_size = oar_tensor_bytes(&tensors[i])};
  if (status == OAR_OK)
    status = write_archive(path, entries, count, error);
  free(entries);
  free(headers);
  return status;
}
