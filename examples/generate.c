/* Greedy decoding through the header alone. The decoder takes input_ids, attention_mask and
 * position_ids, in that order, and gives logits. chat.py leaves such a library, and so does:
 *
 *     ircomp compile model.onnx -o decoder.so --state 'past_key_values.*=present.*'
 *     cc -I. examples/generate.c ./decoder.so -o generate
 *     ./generate 20 504 3575 282      # 20 tokens that follow these three
 */
#include <stdio.h>
#include <stdlib.h>

#include "decoder.h"

enum { MAX_TOKENS = 8192 };
static int64_t tokens[MAX_TOKENS], mask[MAX_TOKENS], positions[MAX_TOKENS];

/* The likeliest token after the first `known`, or -1. The context has `cached` of them already. */
static int64_t next_token(decoder_context *context, int64_t cached, int64_t known) {
    ircomp_tensor arguments[] = {
        {tokens + cached, {1, known - cached}},
        {mask, {1, known}},
        {positions + cached, {1, known - cached}},
    };
    ircomp_tensor logits = {NULL, {0}};
    if (decoder_shapes_main(context, arguments, &logits)) return -1;

    /* If a size depends on the state, the query gives -1 and the library allocates the result. */
    int ours = logits.sizes[1] >= 0 && logits.sizes[2] >= 0;
    if (ours) logits.data = malloc((size_t)(logits.sizes[1] * logits.sizes[2]) * sizeof(float));
    int64_t best = -1;
    if ((!ours || logits.data) && !decoder_call_main(context, arguments, &logits)) {
        const float *last = (float *)logits.data + (logits.sizes[1] - 1) * logits.sizes[2];
        best = 0;
        for (int64_t token = 1; token < logits.sizes[2]; token++)
            if (last[token] > last[best]) best = token;
    }
    (ours ? free : decoder_result_free)(logits.data);
    return best;
}

int main(int argc, char **argv) {
    int64_t known = argc - 2, wanted = argc > 2 ? atoi(argv[1]) : 0;
    if (wanted < 1 || known + wanted > MAX_TOKENS) {
        fprintf(stderr, "usage: %s COUNT TOKEN..., with at most %d in all\n", argv[0], MAX_TOKENS);
        return 2;
    }
    for (int64_t i = 0; i < known; i++) tokens[i] = atoll(argv[i + 2]);
    for (int64_t i = 0; i < MAX_TOKENS; i++) mask[i] = 1, positions[i] = i;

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
