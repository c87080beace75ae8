#include "atomic_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "error.h"

static oar_status fail_to_write(const atomic_file *file, int number, oar_error *error) {
  return oar_fail(error, OAR_IO_ERROR, "cannot write %s: %s", file->target, strerror(number));
}

oar_status atomic_file_open(const char *path, atomic_file *file, oar_error *error) {
  if (!realpath(path, file->target) &&
      snprintf(file->target, sizeof file->target, "%s", path) >= (int)sizeof file->target)
    return fail_to_write(file, ENAMETOOLONG, error);
  struct stat existing;
  if (stat(file->target, &existing) == 0 && !S_ISREG(existing.st_mode))
    return oar_fail(error, OAR_IO_ERROR, "cannot write %s: it is not a regular file", path);

  const char *slash = strrchr(file->target, '/');
  int folder_length = slash ? (int)(slash + 1 - file->target) : 0;
  snprintf(file->draft, sizeof file->draft, "%.*s.", folder_length, file->target);
  int descriptor = open(file->draft, O_WRONLY | O_TMPFILE, 0666);
  file->is_unnamed = descriptor >= 0;
  snprintf(file->draft, sizeof file->draft, "%.*s.oarlock-%x-%x.tmp", folder_length, file->target,
           (unsigned)getpid(), (unsigned)time(NULL));
  file->stream = file->is_unnamed ? fdopen(descriptor, "wb") : fopen(file->draft, "wbx");
  return file->stream ? OAR_OK : fail_to_write(file, errno, error);
}

static bool name_draft(const atomic_file *file) {
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", fileno(file->stream));
  return !file->is_unnamed || linkat(AT_FDCWD, link, AT_FDCWD, file->draft, AT_SYMLINK_FOLLOW) == 0;
}

oar_status atomic_file_finish(atomic_file *file, oar_error *error) {
  bool whole = fflush(file->stream) == 0 && !ferror(file->stream) && name_draft(file);
  whole = fclose(file->stream) == 0 && whole;
  if (whole && rename(file->draft, file->target) == 0)
    return OAR_OK;
  int number = errno;
  unlink(file->draft);
  return fail_to_write(file, number, error);
}
