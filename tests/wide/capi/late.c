/* Opens the library privately, encodes a text and closes the library, twice. Arguments: LIBRARY MODEL TEXT. */
#include <dlfcn.h>
#include <foreword.h>
#include <stdio.h>

#define CALL(name, ...) ((__typeof__(&name))dlsym(library, #name))(__VA_ARGS__)

int main(int argc, char **argv) {
    for (int round = 0; round < 2 && argc == 4; round++) {
        void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
        ForewordTokenizer *tokenizer;
        uint32_t *ids;
        size_t length;
        if (!library || CALL(foreword_abi_version) != FOREWORD_ABI_VERSION) return 1;
        if (CALL(foreword_tokenizer_create, argv[2], NULL, &tokenizer, NULL)) return 2;
        if (CALL(foreword_tokenizer_encode, tokenizer, argv[3], 0, &ids, &length, NULL)) return 3;
        for (size_t i = 0; i < length; i++) printf("%u ", ids[i]);
        puts("");
        CALL(foreword_free_token_ids, ids, length);
        CALL(foreword_tokenizer_free, tokenizer);
        dlclose(library);
    }
    return 0;
}
