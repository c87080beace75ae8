#include "ranks/host.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "checksum.h"
#include "cpu/cores.h"
#include "error.h"
#include "ranks/waiting.h"

/* Containers on one machine have names of their own, but one kernel and the same cores. */
static uint64_t identify_host(void) {
  char name[256] = "";
  FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
  if (!file || !fgets(name, sizeof name, file))
    gethostname(name, sizeof name - 1);
  if (file)
    fclose(file);
  return oar_checksum(name, strlen(name));
}

double oar_share_of_cores(const oar_seat *seats, int32_t count, int32_t own, int quota) {
  int users[CPU_SETSIZE] = {0}, neighbours = 0;
  for (int32_t rank = 0; rank < count; ++rank) {
    if (seats[rank].host != seats[own].host)
      continue;
    ++neighbours;
    for (size_t core = 0; core < CPU_SETSIZE; ++core)
      users[core] += CPU_ISSET(core, &seats[rank].cores) != 0;
  }
  double share = 0, allowed = (double)quota / neighbours;
  for (size_t core = 0; core < CPU_SETSIZE; ++core)
    if (CPU_ISSET(core, &seats[own].cores))
      share += 1.0 / users[core];
  /* Thirds must add up to a whole. */
  return (share < allowed ? share : allowed) + 1e-9;
}

oar_status oar_share_host(oar_job *job, oar_error *error) {
  int32_t count = job->all.size, rank = job->all.position;
  /* After a failure it is not freed, since MPI may still use it. */
  static oar_seat *seats;
  seats = calloc((size_t)count + 1, sizeof *seats);
  if (!seats)
    return oar_fail_to_allocate(error);
  oar_seat *own = &seats[count];
  own->host = identify_host();
  if (sched_getaffinity(0, sizeof own->cores, &own->cores) != 0)
    memset(&own->cores, 0xFF, sizeof own->cores);
  OAR_TRY(oar_gather_from_all(job, own, seats, sizeof *own, "the other ranks to join", error));

  for (int32_t other = 0; other < count; ++other) {
    job->host_position += other < rank && seats[other].host == own->host;
    job->host_size += seats[other].host == own->host;
  }
  int quota = oar_cpu_cgroup_quota("/proc/self/cgroup", "/sys/fs/cgroup");
  double share = oar_share_of_cores(seats, count, rank, quota);
  job->lacks_a_core = share < 1;
  job->threads = share < 1 ? 1 : (int32_t)share;
  free(seats);
  return OAR_OK;
}
