/* The default thread count, against folders that imitate cgroups. */

#include <limits.h>
#include <sched.h>
#include <sys/stat.h>

#include "check.h"
#include "cpu/cores.h"

static void write_text(const char *path, const char *text) { write_file(path, text, strlen(text)); }

static int quota(const char *membership) {
  write_text("cgroup/membership", membership);
  return oar_cpu_cgroup_quota("cgroup/membership", "cgroup");
}

int main(void) {
  const char *folders[] = {"cgroup", "cgroup/outer", "cgroup/outer/inner", "cgroup/cpu"};
  for (size_t i = 0; i < sizeof folders / sizeof *folders; ++i)
    mkdir(folders[i], 0777);

  write_text("cgroup/outer/cpu.max", "250000 100000\n");
  write_text("cgroup/outer/inner/cpu.max", "max 100000\n");
  CHECK(quota("0::/outer/inner\n") == 3);
  CHECK(quota("0::/\n") == INT_MAX);
  write_text("cgroup/outer/inner/cpu.max", "50000 100000\n");
  CHECK(quota("0::/outer/inner\n") == 1);

  /* In a container, version 1 mounts the process's own group as the root. */
  write_text("cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write_text("cgroup/cpu/cpu.cfs_quota_us", "400000\n");
  CHECK(quota("5:memory:/x\nnonsense\n2:cpuacct,cpu:/docker/abc\n") == 4);
  CHECK(quota("3:cpuset:/\n") == INT_MAX);
  write_text("cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  CHECK(quota("2:cpu:/\n") == INT_MAX);

  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
  CHECK(oar_cpu_available_cores() == 1);
}
