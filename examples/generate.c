/* Greedy decoding through the header alone, with the library of any checkpoint:
 *
 *     ircomp compile hf:HuggingFaceTB/SmolLM2-135M-Instruct -o decoder.so
 *     cc -I. examples/generate.c ./decoder.so -o generate
 *     ./generate 20 504 3575 282      # 20 tokens that follow these three
 */
#include <stdio.h>
#include <stdlib.h>

#include "decoder.h"

enum { MAX_TOKENS = 8192 };
static int64_t tokens[MAX_TOKENS];

/* The likeliest token after the first `known`, or -1. The context has `cached` of them already. */
static int64_t next_token(decoder_context *context, int64_t cached, int64_t known) {
    ircomp_tensor new_tokens = {tokens + cached, {1, known - cached}}, logits = {NULL, {0}};
    if (decoder_shapes_main(context, &new_tokens, &logits)) return -1;

    float *scores = logits.data = malloc((size_t)logits.sizes[2] * sizeof(float));
    int64_t best = -1;
    if (scores && !decoder_call_main(context, &new_tokens, &logits)) {
        best = 0;
        for (int64_t token = 1; token < logits.sizes[2]; token++)
            if (scores[token] > scores[best]) best = token;
    }
    free(scores);
    return best;
}

int main(int argc, char **argv) {
    int64_t known = argc - 2, wanted = argc > 2 ? atoi(argv[1]) : 0;
    if (wanted < 1 || known + wanted > MAX_TOKENS) {
        fprintf(stderr, "usage: %s COUNT TOKEN..., with at most %d in all\n", argv[0], MAX_TOKENS);
        return 2;
    }
    for (int64_t i = 0; i < known; i++) tokens[i] = atoll(argv[i + 2]);

    /* The context holds the keys and values, so only the first call takes more than one token. */
    decoder_context *context = decoder_context_create(0);
    for (int64_t cached = 0; context && wanted; wanted--, cached = known++) {
        if ((tokens[known] = next_token(context, cached, known)) < 0) break;
        printf("%lld%c", (long long)tokens[known], wanted > 1 ? ' ' : '\n');
        fflush(stdout);
    }
    if (wanted) fprintf(stderr, "the call failed: %s\n", decoder_context_error(context));
    decoder_context_destroy(context);
    return wanted != 0;
}
