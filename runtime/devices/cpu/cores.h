/* How many cores this process can keep busy. */

#ifndef OAR_CPU_CORES_H
#define OAR_CPU_CORES_H

/* The lesser of the affinity mask's size and the cgroup quota. */
int oar_cpu_available_cores(void);

/* The tightest CPU quota, in cores rounded up, on the groups that the file `membership` lists and
 * on their ancestors, with cgroups mounted at `mount`. INT_MAX when there is none. */
int oar_cpu_cgroup_quota(const char *membership, const char *mount);

/* The least that `measure` gives for the folder of any of those groups, or LLONG_MAX. */
long long oar_cpu_least_in_cgroups(const char *membership, const char *mount,
                                   const char *controller, long long (*measure)(const char *));

#endif
