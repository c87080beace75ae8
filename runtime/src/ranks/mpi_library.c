#include "ranks/mpi_library.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "installation.h"
#include "reader.h"

/* Global, since some libraries load parts of their own that look for their symbols. */
enum { FLAGS = RTLD_NOW | RTLD_GLOBAL | RTLD_NODELETE };

static const char CHOICE[] = "OARLOCK_MPI_LIBRARY";
static const char OPEN_MPI[] = "libmpi.so.40";
static const char *const NAMES[] = {"libmpi.so.12", "libmpich.so.12", "libmpi_abi.so.1", OPEN_MPI,
                                    "libmpi.so"};

bool oar_is_launched(void) {
  static const char *const SIGNS[] = {"PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"};
  for (size_t i = 0; i < OAR_COUNT(SIGNS); ++i)
    if (getenv(SIGNS[i]))
      return true;
  /* An srun that was not set up for MPI. The count of ranks then explains what is wrong. */
  const char *tasks = getenv("SLURM_STEP_NUM_TASKS");
  return tasks && strtol(tasks, NULL, 10) > 1;
}

static void *find_loaded(void) {
  void *library = NULL;
  for (size_t i = 0; i < OAR_COUNT(NAMES) && !library; ++i)
    library = dlopen(NAMES[i], FLAGS | RTLD_NOLOAD);
  return !library && dlsym(RTLD_DEFAULT, "MPI_Initialized") ? dlopen(NULL, FLAGS) : library;
}

/* The library must speak the launcher's protocol: Open MPI has only PMIx, and MPICH mostly PMI. */
static oar_status find_for_launcher(void **library, oar_error *error) {
  const char *chosen = getenv(CHOICE);
  if (chosen && *chosen) {
    *library = dlopen(chosen, FLAGS);
    return *library ? OAR_OK
                    : oar_fail(error, OAR_UNSUPPORTED, "%s cannot be used: %s", CHOICE, dlerror());
  }
  bool needs_open_mpi = getenv("OMPI_COMM_WORLD_RANK");
  if (needs_open_mpi || getenv("PMIX_RANK"))
    *library = dlopen(OPEN_MPI, FLAGS);
  if (!*library)
    *library = oar_open_installed(needs_open_mpi ? "lib/libmpi.so.40" : "lib/libmpi.so.12", FLAGS);
  for (size_t i = 0; i < OAR_COUNT(NAMES) && !*library && !needs_open_mpi; ++i)
    *library = dlopen(NAMES[i], FLAGS);
  if (*library)
    return OAR_OK;
  return oar_fail(error, OAR_UNSUPPORTED,
                  "%s was found; install Oarlock with its mpi extra and use that mpiexec, or set "
                  "%s to the library that goes with the launcher",
                  needs_open_mpi ? "Open MPI has started this process, but no libmpi.so.40"
                                 : "no MPI library",
                  CHOICE);
}

static bool has_standard_abi(void *library) {
  int (*get_version)(int *, int *) = (int (*)(int *, int *))dlsym(library, "MPI_Abi_get_version");
  int major = -1, minor = -1;
  return get_version && get_version(&major, &minor) == 0 && major == 1;
}

static bool find_constants(void *library, oar_mpi *mpi) {
  if (has_standard_abi(library)) {
    *mpi = (oar_mpi){.world = 0x101,
                     .byte = 0x247,
                     .errors_return = 0x143,
                     .any_source = -1,
                     .thread_serialized = 2048};
  } else if (dlsym(library, "ompi_mpi_comm_world")) {
    /* From the global scope, where a program linked with the library has its copies of them. */
    *mpi = (oar_mpi){.world = (uintptr_t)dlsym(RTLD_DEFAULT, "ompi_mpi_comm_world"),
                     .byte = (uintptr_t)dlsym(RTLD_DEFAULT, "ompi_mpi_byte"),
                     .errors_return = (uintptr_t)dlsym(RTLD_DEFAULT, "ompi_mpi_errors_return"),
                     .any_source = -1,
                     .thread_serialized = 2};
  } else if (dlsym(library, "MPIR_Dup_fn")) {
    *mpi = (oar_mpi){.world = 0x44000000,
                     .byte = 0x4C00010D,
                     .errors_return = 0x54000001,
                     .any_source = -2,
                     .thread_serialized = 2};
  }
  return mpi->world && mpi->byte && mpi->errors_return;
}

oar_status oar_mpi_open(oar_mpi *mpi, oar_error *error) {
  void *library = find_loaded();
  if (!library && !oar_is_launched())
    return OAR_OK;
  if (!library)
    OAR_TRY(find_for_launcher(&library, error));
  oar_mpi opened = {0};
  if (!find_constants(library, &opened))
    return oar_fail(error, OAR_UNSUPPORTED,
                    "the MPI library has neither the standard ABI, nor MPICH's, nor Open MPI's");
#define LINK(name, parameters)                                                                     \
  opened.name = (int(*) parameters)dlsym(library, #name);                                          \
  if (!opened.name)                                                                                \
    return oar_fail(error, OAR_UNSUPPORTED, "the MPI library lacks %s; it must be of MPI 3", #name);
  OAR_MPI_FUNCTIONS(LINK)
#undef LINK
  *mpi = opened;
  return OAR_OK;
}

oar_status oar_mpi_outcome(const oar_mpi *mpi, int result, const char *function, oar_error *error) {
  if (result == 0)
    return OAR_OK;
  char text[8192] = "";
  mpi->MPI_Error_string(result, text, &(int){0});
  return oar_fail(error, OAR_JOB_FAILED, "%s failed: %.*s", function, (int)strcspn(text, "\n"),
                  text);
}
