/* Calls dense.ir, or the model that make_onnx.py writes, from C:
 *
 *     ircomp compile examples/dense.ir -o model.so
 *     cc -I. examples/caller.c ./model.so -o caller && ./caller
 */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

int main(void) {
    float x[2][4] = {{1, 2, 3, 4}, {5, 6, 7, 8}};
    ircomp_tensor argument = {x, {2, 4}}, result = {NULL, {0}};

    /* The context owns the threads (0: all cores) and the working memory. */
    model_context *context = model_context_create(0);
    /* The caller allocates the result, whose sizes a query gives. */
    int failed = !context || model_shapes_main(context, &argument, &result);
    int64_t rows = result.sizes[0], columns = result.sizes[1];
    float *y = result.data = failed ? NULL : malloc((size_t)(rows * columns) * sizeof *y);
    failed = !y || model_call_main(context, &argument, &result);

    if (failed) fprintf(stderr, "the call failed: %s\n", model_context_error(context));
    for (int64_t i = 0; !failed && i < rows * columns; i++)
        printf("%g%c", y[i], (i + 1) % columns ? ' ' : '\n');

    free(y);
    model_context_destroy(context);
    return failed;
}
