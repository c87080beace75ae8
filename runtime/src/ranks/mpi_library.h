/* The part of MPI that the runtime uses, in whichever of three ABIs the library has: the standard
 * one, MPICH's or Open MPI's. Building needs no MPI.
 *
 * A handle is an int in MPICH and a pointer in the others. Linux passes either in a whole register
 * or stack slot, low bytes first, so one set of declarations serves, provided that a handle is
 * zero before the library writes it. */

#ifndef OAR_RANKS_MPI_LIBRARY_H
#define OAR_RANKS_MPI_LIBRARY_H

#include "oarlock.h"

typedef uintptr_t oar_mpi_handle;

/* Large enough for each ABI's. Nothing reads it. */
typedef struct oar_mpi_status {
  int64_t words[8];
} oar_mpi_status;

/* Each function's name and parameters. All return an int. */
/* clang-format off */
#define OAR_MPI_FUNCTIONS(X) \
  X(MPI_Initialized, (int *)) \
  X(MPI_Finalized, (int *)) \
  X(MPI_Init_thread, (int *, char ***, int, int *)) \
  X(MPI_Query_thread, (int *)) \
  X(MPI_Is_thread_main, (int *)) \
  X(MPI_Finalize, (void)) \
  X(MPI_Error_string, (int, char *, int *)) \
  X(MPI_Comm_rank, (oar_mpi_handle, int *)) \
  X(MPI_Comm_size, (oar_mpi_handle, int *)) \
  X(MPI_Comm_idup, (oar_mpi_handle, oar_mpi_handle *, oar_mpi_handle *)) \
  X(MPI_Comm_split, (oar_mpi_handle, int, int, oar_mpi_handle *)) \
  X(MPI_Comm_set_errhandler, (oar_mpi_handle, oar_mpi_handle)) \
  X(MPI_Test, (oar_mpi_handle *, int *, oar_mpi_status *)) \
  X(MPI_Iprobe, (int, int, oar_mpi_handle, int *, oar_mpi_status *)) \
  X(MPI_Isend, (const void *, int, oar_mpi_handle, int, int, oar_mpi_handle, oar_mpi_handle *)) \
  X(MPI_Irecv, (void *, int, oar_mpi_handle, int, int, oar_mpi_handle, oar_mpi_handle *)) \
  X(MPI_Ibcast, (void *, int, oar_mpi_handle, int, oar_mpi_handle, oar_mpi_handle *)) \
  X(MPI_Iallgather, (const void *, int, oar_mpi_handle, void *, int, oar_mpi_handle, \
                     oar_mpi_handle, oar_mpi_handle *)) \
  X(MPI_Ialltoall, (const void *, int, oar_mpi_handle, void *, int, oar_mpi_handle, \
                    oar_mpi_handle, oar_mpi_handle *))
/* clang-format on */

#define OAR_MPI_DECLARE_FUNCTION(name, parameters) int(*name) parameters;

typedef struct oar_mpi {
  OAR_MPI_FUNCTIONS(OAR_MPI_DECLARE_FUNCTION)
  oar_mpi_handle world;
  oar_mpi_handle byte;
  oar_mpi_handle errors_return;
  int any_source;
  int thread_serialized;
} oar_mpi;

/* Whether mpiexec or srun has started this process, going by its environment. */
bool oar_is_launched(void);

/* Takes the library that the process has already loaded or, if it was launched, finds one. Without
 * either, it leaves `mpi->MPI_Initialized` NULL. The library stays loaded for good. */
oar_status oar_mpi_open(oar_mpi *mpi, oar_error *error);

oar_status oar_mpi_outcome(const oar_mpi *mpi, int result, const char *function, oar_error *error);

#define OAR_MPI_CALL(mpi, error, function, ...)                                                    \
  oar_mpi_outcome(mpi, (mpi)->function(__VA_ARGS__), #function, error)

#endif
