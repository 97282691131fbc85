/* Run the five kernels from C, with no Python.
 *
 *   ntcompile build kernels
 *   cc examples/call_from_c.c -Ikernels -I/usr/local/cuda/include -Lkernels -lntcompile \
 *      -l:libcuda.so.1 -Wl,-rpath,kernels -o call_from_c
 *   ./call_from_c [FOLDER]
 *
 * With a folder, each tensor is also saved there as raw bytes.
 */
#include <cuda.h>
#include <ntcompile.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TOKENS = 100, HEADS = 4, KV_HEADS = 2, HEAD_SIZE = 64, WIDTH = HEADS * HEAD_SIZE };
enum { COLUMNS = 70, ELEMENTS = TOKENS * WIDTH };

static const char *folder;

#define CHECK(call)                                                \
    do {                                                           \
        int code = (call);                                         \
        if (code) {                                                \
            fprintf(stderr, "%s returned %d\n", #call, code);      \
            exit(1);                                               \
        }                                                          \
    } while (0)

static void *allocate(size_t bytes) {
    CUdeviceptr pointer;
    CHECK(cuMemAlloc(&pointer, bytes));
    return (void *)pointer;
}

static void save(const char *name, const void *tensor, size_t bytes) {
    unsigned char *host = malloc(bytes);
    CHECK(cuMemcpyDtoH(host, (CUdeviceptr)tensor, bytes));
    printf("%-10s %zu bytes, starting %02x %02x\n", name, bytes, host[0], host[1]);
    if (folder) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%s", folder, name);
        FILE *file = fopen(path, "wb");
        CHECK(!file || fwrite(host, 1, bytes, file) != bytes || fclose(file));
    }
    free(host);
}

/* bfloat16 values between -1 and 1. A bfloat16 is the upper half of a float. */
static void *random_tensor(const char *name) {
    static uint16_t host[ELEMENTS];
    for (int i = 0; i < ELEMENTS; ++i) {
        float value = 2.0f * rand() / RAND_MAX - 1;
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        host[i] = bits >> 16;
    }
    void *tensor = allocate(sizeof host);
    CHECK(cuMemcpyHtoD((CUdeviceptr)tensor, host, sizeof host));
    save(name, tensor, sizeof host);
    return tensor;
}

int main(int argc, char **argv) {
    folder = argc > 1 ? argv[1] : NULL;
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));

    /* Each op reads as much of these as its shapes need. */
    void *x = random_tensor("x"), *y = random_tensor("y"), *z = random_tensor("z");
    void *output = allocate(2 * ELEMENTS);
    int64_t *counts = allocate(COLUMNS * sizeof *counts);
    const ntcompile_dtype dtype = NTCOMPILE_BFLOAT16;

    CHECK(ntcompile_rms_norm(NULL, dtype, output, x, y, TOKENS, WIDTH, 1e-6f));
    save("rms_norm", output, 2 * ELEMENTS);

    CHECK(ntcompile_silu_mul(NULL, dtype, output, x, y, TOKENS, WIDTH));
    save("silu_mul", output, 2 * ELEMENTS);

    CHECK(ntcompile_rope(NULL, dtype, output, x, y, z, TOKENS, HEADS, HEAD_SIZE));
    save("rope", output, 2 * ELEMENTS);

    CHECK(ntcompile_attention(NULL, dtype, 0, output, x, y, z, 1, HEADS, KV_HEADS, TOKENS, TOKENS,
                              HEAD_SIZE, 0.125f, 1));
    save("attention", output, 2 * ELEMENTS);

    CHECK(ntcompile_matmul_nnz(NULL, dtype, 0, output, counts, x, y, z, TOKENS, COLUMNS, WIDTH,
                               NTCOMPILE_RELU));
    save("matmul_nnz", output, 2 * TOKENS * COLUMNS);
    save("counts", counts, COLUMNS * sizeof *counts);
    return 0;
}
