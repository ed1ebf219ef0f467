/* Checks input. Decoding it in Python just for that would add a tenth to a long request. */
#include <string.h>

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
