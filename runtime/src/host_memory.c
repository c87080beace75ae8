#include "host_memory.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "cpu/cores.h"

/* The number on the line that starts with `key`, or -1 if there is none or it says "max". */
static long long read_number(const char *folder, const char *name, const char *key) {
  char path[PATH_MAX];
  if (snprintf(path, sizeof path, "%s%s", folder, name) >= (int)sizeof path)
    return -1;
  FILE *file = fopen(path, "re");
  if (!file)
    return -1;
  long long number = -1;
  for (char line[256]; fgets(line, sizeof line, file);)
    if (strncmp(line, key, strlen(key)) == 0 && sscanf(line + strlen(key), "%lld", &number) == 1)
      break;
  fclose(file);
  return number;
}

static long long room_in_group(const char *folder) {
  long long limit = read_number(folder, "/memory.max", "");
  long long used = read_number(folder, "/memory.stat", "anon ");
  if (limit < 0) {
    limit = read_number(folder, "/memory.limit_in_bytes", "");
    used = read_number(folder, "/memory.stat", "total_rss ");
  }
  if (limit < 0 || used < 0)
    return LLONG_MAX;
  return limit > used ? limit - used : 0;
}

size_t oar_free_host_memory(const char *meminfo, const char *membership, const char *mount) {
  long long room = oar_cpu_least_in_cgroups(membership, mount, "memory", room_in_group);
  long long kibibytes = read_number("", meminfo, "MemAvailable:");
  return (size_t)(kibibytes >= 0 && kibibytes < room / 1024 ? kibibytes * 1024 : room);
}
