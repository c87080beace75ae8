/* Reads JSON from start to end, building no tree. The first failure sticks, and ends every loop. */

#ifndef OAR_WEIGHTS_JSON_H
#define OAR_WEIGHTS_JSON_H

#include <stdbool.h>
#include <stdint.h>

typedef struct oar_json {
  /* Strings are decoded in place. `*end` is a NUL. */
  char *next;
  const char *end;
  bool failed;
} oar_json;

/* Loop over an object's members or an array's items, reading one value each time. `first` is true
 * for the call that meets the opening bracket. NULL or false follows the closing one. */
const char *oar_json_member(oar_json *json, bool first);
bool oar_json_item(oar_json *json, bool first);

/* Each control character becomes '?', so that the string can be compared and printed. */
const char *oar_json_string(oar_json *json);

/* An integer that is not negative. */
int64_t oar_json_count(oar_json *json);

void oar_json_skip(oar_json *json);

/* Whether all went well, and only white space is left. */
bool oar_json_finish(oar_json *json);

#endif
