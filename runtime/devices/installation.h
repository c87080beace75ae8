/* Libraries that pip has installed beside the runtime. */

#ifndef OAR_INSTALLATION_H
#define OAR_INSTALLATION_H

/* Opens the first library that matches a glob pattern under the prefix that holds this code, such
 * as a virtual environment. NULL if there is none, or it cannot be loaded. */
void *oar_open_installed(const char *pattern, int flags);

#endif
