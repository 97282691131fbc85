// Check a call, find the kernel that was built for it, and describe its tensors to NineToothed.
#include <cuda.h>

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <vector>

#include "kernels.inc"
#include "ntcompile.h"

namespace {

struct Key {
    int dtype, aligned, head_size, tile, activation, biased;
};

struct Kernel {
    const char *op;
    Key key;
    void *launch;
};

const Kernel kernels[] = {NTCOMPILE_KERNELS};

void *find(const char *op, Key wanted) {
    for (const auto &[name, key, launch] : kernels) {
        if (!std::strcmp(name, op) && key.dtype == wanted.dtype && key.aligned == wanted.aligned &&
            key.head_size == wanted.head_size && (!wanted.tile || key.tile == wanted.tile) &&
            key.activation == wanted.activation && key.biased == wanted.biased) {
            return launch;
        }
    }
    return nullptr;
}

// A dense tensor, or a scalar on the host. Every index of dimension `shared` has the same data.
class Operand {
public:
    Operand(const void *data, std::vector<int64_t> sizes = {}, int shared = -1)
        : data_(const_cast<void *>(data)), shape_(sizes.begin(), sizes.end()), strides_(sizes) {
        int64_t step = 1;
        for (int dim = int(sizes.size()) - 1; dim >= 0; --dim) {
            strides_[dim] = dim == shared ? 0 : step;
            step *= dim == shared ? 1 : sizes[dim];
        }
    }

    bool empty() const { return std::count(shape_.begin(), shape_.end(), 0); }

    bool valid() const {
        double rows = 1;
        for (size_t dim = 0; dim < shape_.size(); ++dim) {
            if (int64_t(shape_[dim]) < 0) return false;
            if (dim + 1 < shape_.size()) rows *= shape_[dim];
        }
        return rows <= INT32_MAX && (data_ || empty());
    }

    bool aligned() const {
        return shape_.empty() || (uintptr_t(data_) % 16 == 0 && shape_.back() % 16 == 0);
    }

    NineToothedTensor described() { return {data_, shape_.data(), strides_.data()}; }

private:
    void *data_;
    std::vector<uint64_t> shape_;
    std::vector<int64_t> strides_;
};

int nothing() { return NTCOMPILE_OK; }

// `prepare` runs once the call is known to be good, so a refused call writes nothing.
template <typename Prepare, typename... Rest>
int run(const char *op, Key key, void *stream, Prepare prepare, Operand output, Rest... rest) {
    if (!(output.valid() && ... && rest.valid())) return NTCOMPILE_INVALID_ARGUMENT;
    key.aligned = (output.aligned() && ... && rest.aligned());
    void *launch = find(op, key);
    if (!launch) return NTCOMPILE_NOT_BUILT;

    unsigned long long context;
    if (int error = cuCtxGetId(nullptr, &context)) return error;
    if (int error = prepare()) return error;
    if (output.empty()) return NTCOMPILE_OK;
    using Launch = int (*)(void *, NineToothedTensor, decltype(rest.described())...);
    return Launch(launch)(stream, output.described(), rest.described()...);
}

}  // namespace

int ntcompile_rms_norm(void *stream, ntcompile_dtype dtype, void *output, const void *x,
                       const void *weight, int32_t rows, int32_t width, float eps) {
    return run("rms_norm", {dtype}, stream, nothing, Operand(output, {rows, width}),
               Operand(x, {rows, width}), Operand(weight, {1, width}), Operand(&eps));
}

int ntcompile_silu_mul(void *stream, ntcompile_dtype dtype, void *output, const void *gate,
                       const void *up, int32_t rows, int32_t width) {
    return run("silu_mul", {dtype}, stream, nothing, Operand(output, {rows, width}),
               Operand(gate, {rows, width}), Operand(up, {rows, width}));
}

int ntcompile_rope(void *stream, ntcompile_dtype dtype, void *output, const void *x,
                   const void *cos, const void *sin, int32_t tokens, int32_t heads,
                   int32_t head_size) {
    if (int64_t(tokens) * heads > INT32_MAX / 2) return NTCOMPILE_INVALID_ARGUMENT;
    std::vector<int64_t> halves = {tokens, heads, 2, head_size / 2};
    return run("rope", {dtype, 0, head_size}, stream, nothing, Operand(output, halves),
               Operand(x, halves), Operand(cos, halves, 1), Operand(sin, halves, 1));
}

int ntcompile_attention(void *stream, ntcompile_dtype dtype, int32_t tile, void *output,
                        const void *query, const void *key, const void *value, int32_t batch,
                        int32_t heads, int32_t kv_heads, int32_t queries, int32_t keys,
                        int32_t head_size, float scale, int causal) {
    if (kv_heads <= 0 || heads % kv_heads) return NTCOMPILE_INVALID_ARGUMENT;
    std::vector<int64_t> owned = {batch, kv_heads, heads / kv_heads, queries, head_size};
    std::vector<int64_t> swept = {batch, kv_heads, heads / kv_heads, keys, head_size};
    int32_t upper = causal ? keys - queries : keys;
    return run("attention", {dtype, 0, head_size, tile}, stream, nothing, Operand(output, owned),
               Operand(query, owned), Operand(key, swept, 2), Operand(value, swept, 2),
               Operand(&scale), Operand(&upper));
}

int ntcompile_matmul_nnz(void *stream, ntcompile_dtype dtype, int32_t tile, void *y,
                         int64_t *counts, const void *a, const void *b, const void *bias,
                         int32_t m, int32_t n, int32_t k, ntcompile_activation activation) {
    auto clear = [=] {
        return n ? int(cuMemsetD8Async(CUdeviceptr(counts), 0, n * sizeof *counts, CUstream(stream)))
                 : nothing();
    };
    auto multiply = [&](auto... biases) {
        Key key = {dtype, 0, 0, tile, activation, sizeof...(biases)};
        return run("matmul_nnz", key, stream, clear, Operand(y, {m, n}), Operand(counts, {n}),
                   Operand(a, {m, k}), Operand(b, {k, n}), biases...);
    };
    return bias ? multiply(Operand(bias, {1, n})) : multiply();
}
