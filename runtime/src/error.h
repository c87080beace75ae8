/* Reporting failures. */

#ifndef OAR_ERROR_H
#define OAR_ERROR_H

#include "oarlock.h"

/* Writes the message, unless `error` is NULL, and returns `status`. */
__attribute__((format(printf, 3, 4))) oar_status oar_fail(oar_error *error, oar_status status,
                                                          const char *format, ...);

oar_status oar_fail_to_allocate(oar_error *error);

/* For functions that have nothing to clean up. */
#define OAR_TRY(expression)                                                                        \
  do {                                                                                             \
    oar_status tried_status = (expression);                                                        \
    if (tried_status != OAR_OK)                                                                    \
      return tried_status;                                                                         \
  } while (0)

#endif
