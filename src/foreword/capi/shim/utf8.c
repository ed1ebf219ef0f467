/* Checks and writes UTF-8, in blocks where it is ASCII. Python's codecs take a text with one curly quote character by
 * character, which adds a tenth to a long request each way. */
#include <Python.h>

#include "shim.h"

enum { BLOCK = 64 };

static bool is_ascii_block(const unsigned char *at) {
    uint64_t words[BLOCK / 8], seen = 0;
    memcpy(words, at, BLOCK);
    for (int i = 0; i < BLOCK / 8; i++) seen |= words[i];
    return !(seen & 0x8080808080808080u);
}

/* Zero if it is overlong, a surrogate, past U+10FFFF or cut short. The string's NUL ends the look-ahead. */
static int character_length(const unsigned char *at) {
    if (at[0] < 0x80) return 1;
    if (at[0] < 0xC2 || at[0] > 0xF4) return 0;
    int lowest = at[0] == 0xE0 ? 0xA0 : at[0] == 0xF0 ? 0x90 : 0x80;
    int highest = at[0] == 0xED ? 0x9F : at[0] == 0xF4 ? 0x8F : 0xBF;
    if (at[1] < lowest || at[1] > highest) return 0;
    int length = at[0] < 0xE0 ? 2 : at[0] < 0xF0 ? 3 : 4;
    for (int i = 2; i < length; i++)
        if ((at[i] & 0xC0) != 0x80) return 0;
    return length;
}

bool is_utf8(const char *text) {
    const unsigned char *at = (const unsigned char *)text, *end = at + strlen(text);
    while (at < end) {
        while (end - at >= BLOCK && is_ascii_block(at)) at += BLOCK;
        for (const unsigned char *stop = end - at < BLOCK ? end : at + BLOCK; at < stop;) {
            int length = character_length(at);
            if (!length) return false;
            at += length;
        }
    }
    return true;
}

static unsigned char *write_character(unsigned char *out, Py_UCS4 code) {
    static const unsigned char LEADS[] = {0x00, 0xC0, 0xE0, 0xF0};
    int more = (code > 0x7F) + (code > 0x7FF) + (code > 0xFFFF);
    *out++ = LEADS[more] | code >> 6 * more;
    while (more--) *out++ = 0x80 | (code >> 6 * more & 0x3F);
    return out;
}

/* Inlined for each width of character, so that the compiler can vectorize the loop over a block. */
__attribute__((always_inline)) static inline size_t write_characters(unsigned char *restrict start, int width,
                                                                     const void *restrict data, size_t length) {
    unsigned char *out = start;
    size_t at = 0;
    for (; length - at >= BLOCK; at += BLOCK) {
        Py_UCS4 seen = 0;
        for (size_t i = 0; i < BLOCK; i++) {
            Py_UCS4 code = PyUnicode_READ(width, data, at + i);
            seen |= code;
            out[i] = (unsigned char)code;
        }
        if (seen < 0x80)
            out += BLOCK;
        else
            for (size_t i = 0; i < BLOCK; i++) out = write_character(out, PyUnicode_READ(width, data, at + i));
    }
    for (; at < length; at++) out = write_character(out, PyUnicode_READ(width, data, at));
    return out - start;
}

char *copy_as_utf8(uintptr_t object, size_t *size) {
    PyObject *text = (PyObject *)object;
    bool is_bytes = PyBytes_Check(text), is_encoded = is_bytes || PyUnicode_IS_ASCII(text);
    const void *data = is_bytes ? PyBytes_AS_STRING(text) : PyUnicode_DATA(text);
    size_t length = is_bytes ? PyBytes_GET_SIZE(text) : PyUnicode_GET_LENGTH(text);
    int width = is_encoded ? 0 : PyUnicode_KIND(text);
    size_t most = length * (width + 1); /* a character takes at most one byte more than Python gives it */
    unsigned char *out = malloc(most + 1);
    if (!out) return NULL;
    if (is_encoded) memcpy(out, data, length);
    *size = width == 1   ? write_characters(out, 1, data, length)
            : width == 2 ? write_characters(out, 2, data, length)
            : width == 4 ? write_characters(out, 4, data, length)
                         : length;
    out[*size] = 0;
    char *fitted = *size < most ? realloc(out, *size + 1) : NULL;
    return fitted ? fitted : (char *)out;
}
