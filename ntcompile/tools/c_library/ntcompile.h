/* ntcompile's five basic kernels, compiled ahead of time.
 *
 * Tensors are dense, row-major, and in the memory of the current CUDA context. Each call is
 * enqueued on `stream` (a CUstream or cudaStream_t; NULL is the default one). A call is fastest
 * when its pointers are multiples of 16 bytes and its rows are multiples of 16 elements.
 *
 * `tile` picks among the tiles that were built. Zero picks the first.
 * A call returns NTCOMPILE_OK, one of the negative codes below, or a positive CUresult.
 */
#ifndef NTCOMPILE_H
#define NTCOMPILE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { NTCOMPILE_OK = 0, NTCOMPILE_NOT_BUILT = -1, NTCOMPILE_INVALID_ARGUMENT = -2 };

typedef enum { NTCOMPILE_FLOAT32, NTCOMPILE_FLOAT16, NTCOMPILE_BFLOAT16 } ntcompile_dtype;
typedef enum { NTCOMPILE_IDENTITY, NTCOMPILE_RELU, NTCOMPILE_RELU_SQUARED } ntcompile_activation;

/* output = x * rsqrt(mean(x * x) + eps) * weight, for x[rows][width] and weight[width]. */
int ntcompile_rms_norm(void *stream, ntcompile_dtype dtype, void *output, const void *x,
                       const void *weight, int32_t rows, int32_t width, float eps);

/* output = silu(gate) * up, all [rows][width]. */
int ntcompile_silu_mul(void *stream, ntcompile_dtype dtype, void *output, const void *gate,
                       const void *up, int32_t rows, int32_t width);

/* output = x * cos + concatenate(-second half of x, first half of x) * sin,
 * for x[tokens][heads][head_size] and tables of [tokens][head_size]. */
int ntcompile_rope(void *stream, ntcompile_dtype dtype, void *output, const void *x,
                   const void *cos, const void *sin, int32_t tokens, int32_t heads,
                   int32_t head_size);

/* output = softmax(query key^T * scale) value, for query[batch][heads][queries][head_size] and
 * key and value of [batch][kv_heads][keys][head_size]. Each KV head serves a run of neighbouring
 * query heads. With `causal`, the last query is aligned with the last key. */
int ntcompile_attention(void *stream, ntcompile_dtype dtype, int32_t tile, void *output,
                        const void *query, const void *key, const void *value, int32_t batch,
                        int32_t heads, int32_t kv_heads, int32_t queries, int32_t keys,
                        int32_t head_size, float scale, int causal);

/* y[m][n] = activation(a[m][k] b[k][n] + bias[n]), where `bias` may be NULL.
 * counts[n] becomes the number of nonzero entries in each column of y. */
int ntcompile_matmul_nnz(void *stream, ntcompile_dtype dtype, int32_t tile, void *y,
                         int64_t *counts, const void *a, const void *b, const void *bias,
                         int32_t m, int32_t n, int32_t k, ntcompile_activation activation);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
