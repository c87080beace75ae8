#include "weights/json.h"

#include <stddef.h>
#include <string.h>

enum { MAX_DEPTH = 32 };

static char peek(oar_json *json) {
  json->next += strspn(json->next, " \t\r\n");
  return json->failed ? '\0' : *json->next;
}

static bool accept(oar_json *json, char wanted) {
  bool found = peek(json) == wanted;
  json->next += found;
  return found;
}

static bool expect(oar_json *json, char wanted) {
  json->failed |= !accept(json, wanted);
  return !json->failed;
}

static bool has_more(oar_json *json, bool first, char opening, char closing) {
  if (first)
    return expect(json, opening) && !accept(json, closing);
  return !accept(json, closing) && expect(json, ',');
}

bool oar_json_item(oar_json *json, bool first) { return has_more(json, first, '[', ']'); }

const char *oar_json_member(oar_json *json, bool first) {
  if (!has_more(json, first, '{', '}'))
    return NULL;
  const char *key = oar_json_string(json);
  return expect(json, ':') ? key : NULL;
}

/* The digits after "\u". */
static uint32_t read_code_unit(oar_json *json) {
  uint32_t unit = 0;
  for (int i = 0; i < 4 && !json->failed; ++i) {
    char digit = *json->next;
    json->failed = !digit || !strchr("0123456789abcdefABCDEF", digit);
    json->next += !json->failed;
    unit = unit * 16 + (uint32_t)(digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
  }
  return unit;
}

/* What follows a backslash. */
static uint32_t read_escape(oar_json *json) {
  char letter = *json->next;
  json->failed = !letter || !strchr("\"\\/bfnrtu", letter);
  json->next += !json->failed;
  if (letter != 'u')
    return letter >= 'a' ? '?' : (uint32_t)letter;
  uint32_t high = read_code_unit(json);
  if (high >> 10 != 0xD800 >> 10 || strncmp(json->next, "\\u", 2) != 0)
    return high;
  json->next += 2;
  uint32_t low = read_code_unit(json);
  json->failed |= low >> 10 != 0xDC00 >> 10;
  return 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF));
}

/* No character is longer than its escape, so this never overtakes the reading. */
static char *put_utf8(char *place, uint32_t code) {
  static const unsigned char LEADS[] = {0, 0xC0, 0xE0, 0xF0};
  int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  *place++ = (char)(code < ' ' ? '?' : LEADS[trailing] | code >> 6 * trailing);
  while (trailing-- > 0)
    *place++ = (char)(0x80 | (code >> 6 * trailing & 0x3F));
  return place;
}

const char *oar_json_string(oar_json *json) {
  if (!expect(json, '"'))
    return "";
  char *start = json->next, *place = start;
  while (*json->next != '"') {
    char character = *json->next;
    json->failed = (unsigned char)character < ' ';
    json->next += !json->failed;
    uint32_t code = character == '\\' ? read_escape(json) : 0;
    if (json->failed)
      return "";
    if (character == '\\')
      place = put_utf8(place, code);
    else
      *place++ = character;
  }
  ++json->next;
  *place = '\0';
  return start;
}

int64_t oar_json_count(oar_json *json) {
  int64_t value = 0;
  json->failed |= peek(json) < '0' || peek(json) > '9';
  while (!json->failed && *json->next >= '0' && *json->next <= '9')
    json->failed = __builtin_mul_overflow(value, 10, &value) ||
                   __builtin_add_overflow(value, *json->next++ - '0', &value);
  return json->failed ? 0 : value;
}

static void skip_value(oar_json *json, int depth) {
  json->failed |= depth > MAX_DEPTH;
  char start = peek(json);
  if (start == '{') {
    for (bool first = true; oar_json_member(json, first); first = false)
      skip_value(json, depth + 1);
  } else if (start == '[') {
    for (bool first = true; oar_json_item(json, first); first = false)
      skip_value(json, depth + 1);
  } else if (start == '"') {
    oar_json_string(json);
  } else {
    /* A number, true, false or null. */
    size_t length = strspn(json->next, "0123456789+-.Eaeflnrstu");
    json->failed |= length == 0;
    json->next += length;
  }
}

void oar_json_skip(oar_json *json) { skip_value(json, 0); }

bool oar_json_finish(oar_json *json) {
  peek(json);
  return !json->failed && json->next == json->end;
}
