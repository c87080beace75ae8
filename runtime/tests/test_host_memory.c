/* The host's free memory, against files that imitate the kernel's. */

#include <sys/stat.h>

#include "check.h"
#include "host_memory.h"

static void write_text(const char *path, const char *text) { write_file(path, text, strlen(text)); }

static size_t free_bytes(const char *membership) {
  write_text("groups/membership", membership);
  return oar_free_host_memory("groups/meminfo", "groups/membership", "groups");
}

int main(void) {
  const char *folders[] = {"groups", "groups/outer", "groups/outer/inner", "groups/memory"};
  for (size_t i = 0; i < sizeof folders / sizeof *folders; ++i)
    mkdir(folders[i], 0777);
  write_text("groups/meminfo", "MemTotal:  64 kB\nMemFree:  2 kB\nMemAvailable:  10 kB\n");
  CHECK(free_bytes("0::/\n") == 10240);

  write_text("groups/outer/memory.max", "9000\n");
  write_text("groups/outer/memory.stat", "anon_thp 7\nanon 4000\nfile 5000\n");
  write_text("groups/outer/inner/memory.max", "max\n");
  write_text("groups/outer/inner/memory.stat", "anon 3000\n");
  CHECK(free_bytes("0::/outer/inner\n") == 5000);

  write_text("groups/memory/memory.limit_in_bytes", "3000\n");
  write_text("groups/memory/memory.stat", "rss 1\ntotal_rss 3500\n");
  CHECK(free_bytes("2:cpu:/x\n5:memory:/docker/abc\n") == 0);
  CHECK(oar_free_host_memory("groups/none", "groups/none", "groups") > (size_t)1 << 60);
}
