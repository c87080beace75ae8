#include "installation.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char *find_last(char *text, const char *part) {
  char *last = NULL;
  for (char *found = strstr(text, part); found; found = strstr(found + 1, part))
    last = found;
  return last;
}

/* This code is in a package under PREFIX/lib/pythonX.Y, or in a program in PREFIX/bin. */
static bool find_prefix(char prefix[PATH_MAX]) {
  static const char ANCHOR = 0;
  Dl_info info;
  struct link_map *object;
  if (!dladdr1(&ANCHOR, &info, (void **)&object, RTLD_DL_LINKMAP))
    return false;
  bool is_program = object->l_name[0] == '\0';
  if (!realpath(is_program ? "/proc/self/exe" : object->l_name, prefix))
    return false;
  char *end = find_last(prefix, is_program ? "/bin/" : "/lib/python");
  if (!end && !is_program)
    end = find_last(prefix, "/lib64/python");
  if (end)
    *end = '\0';
  return end != NULL;
}

void *oar_open_installed(const char *pattern, int flags) {
  char prefix[PATH_MAX], whole[3 * PATH_MAX];
  if (!find_prefix(prefix))
    return NULL;
  size_t length = 0;
  for (const char *letter = prefix; *letter; ++letter) {
    if (strchr("*?[\\", *letter))
      whole[length++] = '\\';
    whole[length++] = *letter;
  }
  snprintf(whole + length, sizeof whole - length, "/%s", pattern);
  glob_t found = {0};
  void *library = glob(whole, 0, NULL, &found) == 0 ? dlopen(found.gl_pathv[0], flags) : NULL;
  globfree(&found);
  return library;
}
