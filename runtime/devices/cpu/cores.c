#include "cores.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Reads up to two numbers. They stay as they were if the file is missing or says "max". */
static int read_numbers(const char *folder, const char *name, long long *first, long long *second) {
  char path[PATH_MAX];
  if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
    return 0;
  FILE *file = fopen(path, "re");
  if (!file)
    return 0;
  int count = fscanf(file, "%lld %lld", first, second);
  fclose(file);
  return count;
}

static long long group_quota(const char *folder) {
  long long quota = 0, period = 0, unused;
  if (read_numbers(folder, "cpu.max", &quota, &period) != 2) {
    read_numbers(folder, "cpu.cfs_quota_us", &quota, &unused);
    read_numbers(folder, "cpu.cfs_period_us", &period, &unused);
  }
  if (quota <= 0 || period <= 0 || quota / period >= INT_MAX)
    return INT_MAX;
  return (quota - 1) / period + 1;
}

static bool lists(char *controllers, const char *controller) {
  for (char *name; (name = strsep(&controllers, ","));)
    if (strcmp(name, controller) == 0)
      return true;
  return false;
}

long long oar_cpu_least_in_cgroups(const char *membership, const char *mount,
                                   const char *controller, long long (*measure)(const char *)) {
  long long least = LLONG_MAX;
  FILE *file = fopen(membership, "re");
  if (!file)
    return least;
  /* Each line is "id:controllers:group". Version 2 lists no controllers. */
  for (char line[PATH_MAX]; fgets(line, sizeof line, file);) {
    char *rest = line;
    strsep(&rest, ":");
    char *controllers = strsep(&rest, ":");
    char *group = strsep(&rest, "\n");
    if (!group || (*controllers && !lists(controllers, controller)))
      continue;
    for (bool more = true; more;) {
      char folder[PATH_MAX];
      snprintf(folder, sizeof folder, "%s/%s%s", mount, *controllers ? controller : "", group);
      long long measured = measure(folder);
      least = measured < least ? measured : least;
      char *last_slash = strrchr(group, '/');
      more = last_slash != NULL;
      if (more)
        *last_slash = '\0';
    }
  }
  fclose(file);
  return least;
}

int oar_cpu_cgroup_quota(const char *membership, const char *mount) {
  long long least = oar_cpu_least_in_cgroups(membership, mount, "cpu", group_quota);
  return least < INT_MAX ? (int)least : INT_MAX;
}

int oar_cpu_available_cores(void) {
  cpu_set_t mask;
  int cores = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask)
                                                            : (int)sysconf(_SC_NPROCESSORS_ONLN);
  int quota = oar_cpu_cgroup_quota("/proc/self/cgroup", "/sys/fs/cgroup");
  cores = quota < cores ? quota : cores;
  return cores > 1 ? cores : 1;
}
