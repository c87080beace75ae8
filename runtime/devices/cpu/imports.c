#include "imports.h"

#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

#include "failure.h"

/* On another machine, a library that was named by its path is looked for by its file's name. */
static void *open_import(const char *library) {
  const char *slash = strrchr(library, '/');
  const char *name = slash && access(library, F_OK) != 0 ? slash + 1 : library;
  return dlopen(name, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
}

oar_device_status oar_cpu_resolve_imports(const oar_cpu_library *code, oar_device_error *error) {
  const char *library = dlsym(code->handle, "oar_import_names");
  void **slot = dlsym(code->handle, "oar_imports");
  for (; library && slot && *library; ++slot) {
    const char *function = library + strlen(library) + 1;
    void *handle = open_import(library);
    if (!handle)
      return oar_device_fail(
          error, OAR_DEVICE_FAILED,
          "the custom kernel %s needs the library %s, which cannot be loaded: %s", function,
          library, dlerror());
    *slot = dlsym(handle, function);
    dlclose(handle);
    if (!*slot)
      return oar_device_fail(error, OAR_DEVICE_FAILED, "the library %s lacks the custom kernel %s",
                             library, function);
    library = function + strlen(function) + 1;
  }
  return OAR_DEVICE_OK;
}
