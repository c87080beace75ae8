/* How many cores this process can keep busy. */

#ifndef OAR_CPU_CORES_H
#define OAR_CPU_CORES_H

/* The lesser of the affinity mask's size and the cgroup quota. */
int oar_cpu_available_cores(void);

/* The tightest CPU quota, in cores rounded up, on the groups that the file `membership` lists and
 * on their ancestors, with cgroups mounted at `mount`. INT_MAX when there is none. */
int oar_cpu_cgroup_quota(const char *membership, const char *mount);

#endif
