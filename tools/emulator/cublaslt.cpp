// Stands in for cuBLASLt: products of column-major matrices in BF16 or F32, summed in F32.

#include <cstdlib>
#include <cstring>
#include <vector>

#include "machine.h"

namespace {

enum Status { SUCCESS = 0, INVALID_VALUE = 7, NOT_SUPPORTED = 15 };
enum Type { F32 = 0, BF16 = 14 };
enum Epilogue { NO_EPILOGUE = 1, BIAS = 4 };

struct Product {
    int transposes_a = 0, transposes_b = 0, epilogue = NO_EPILOGUE;
    const void *bias = nullptr;
};

float read(Type type, const void *values, u64 index) {
    return type == F32 ? static_cast<const float *>(values)[index]
                       : __builtin_bit_cast(float, u32(static_cast<const u16 *>(values)[index]) << 16);
}

void write(Type type, void *values, u64 index, float value) {
    const u32 bits = __builtin_bit_cast(u32, value);
    if (type == F32) {
        static_cast<float *>(values)[index] = value;
    } else {
        static_cast<u16 *>(values)[index] = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
}

struct Layout {
    Type type;
    u64 rows, columns, stride;

    // Its columns, or else its rows, one after the other.
    std::vector<float> lines(const void *values, bool are_columns) const {
        std::vector<float> lines(rows * columns);
        for (u64 column = 0; column < columns; column++) {
            for (u64 row = 0; row < rows; row++) {
                lines[are_columns ? column * rows + row : row * columns + column] =
                    read(type, values, column * stride + row);
            }
        }
        return lines;
    }
};

// `cublasLtMatmulHeuristicResult_t`
struct Choice {
    u64 algorithm[8], workspace_bytes;
    int status;
    float waves;
    int reserved[4];
};

bool is_supported(const Layout *a, const Layout *b, const Layout *c, const Layout *d) {
    return a->type == b->type && c->type == d->type && (a->type == BF16 || d->type == F32);
}

int handle;

} // namespace

extern "C" {

size_t cublasLtGetVersion() { return MAJOR * 10000; }
Status cublasLtCreate(void **made) { return *made = &handle, SUCCESS; }
Status cublasLtDestroy(void *) { return SUCCESS; }
Status cublasLtMatmulPreferenceCreate(void **made) { return *made = &handle, SUCCESS; }
Status cublasLtMatmulPreferenceSetAttribute(void *, int, const void *, size_t) { return SUCCESS; }
Status cublasLtMatmulPreferenceDestroy(void *) { return SUCCESS; }
Status cublasLtMatmulDescCreate(Product **product, int, int) { return *product = new Product, SUCCESS; }
Status cublasLtMatmulDescDestroy(Product *product) { return delete product, SUCCESS; }
Status cublasLtMatrixLayoutDestroy(Layout *layout) { return delete layout, SUCCESS; }

Status cublasLtMatrixLayoutCreate(Layout **layout, Type type, u64 rows, u64 columns, u64 stride) {
    if ((type != F32 && type != BF16) || stride < rows) {
        return INVALID_VALUE;
    }
    return *layout = new Layout{type, rows, columns, stride}, SUCCESS;
}

Status cublasLtMatmulDescSetAttribute(Product *product, int attribute, const void *value, size_t bytes) {
    const auto set = [&](auto &field) {
        return bytes == sizeof field ? (memcpy(&field, value, bytes), SUCCESS) : INVALID_VALUE;
    };
    switch (attribute) {
    case 3: return set(product->transposes_a);
    case 4: return set(product->transposes_b);
    case 7: return set(product->epilogue);
    case 8: return set(product->bias);
    default: return NOT_SUPPORTED;
    }
}

Status cublasLtMatmulAlgoGetHeuristic(void *, const Product *, const Layout *a, const Layout *b, const Layout *c,
                                      const Layout *d, void *, int, Choice *choices, int *count) {
    return choices[0] = {}, *count = 1, is_supported(a, b, c, d) ? SUCCESS : NOT_SUPPORTED;
}

// d [m, n] = alpha · a [m, k] · b [k, n] + beta · c [m, n] + bias [m]
Status cublasLtMatmul(void *, const Product *product, const float *alpha, const void *a, const Layout *a_layout,
                      const void *b, const Layout *b_layout, const float *beta, const void *c, const Layout *c_layout,
                      void *d, const Layout *d_layout, const void *, void *, size_t, void *) {
    if (!is_supported(a_layout, b_layout, c_layout, d_layout) ||
        (product->epilogue != NO_EPILOGUE && product->epilogue != BIAS)) {
        return NOT_SUPPORTED;
    }
    const u64 m = d_layout->rows, n = d_layout->columns, k = product->transposes_a ? a_layout->rows : a_layout->columns;
    if (a_layout->rows * a_layout->columns != m * k || b_layout->rows * b_layout->columns != k * n ||
        (product->transposes_b ? b_layout->columns : b_layout->rows) != k) {
        return INVALID_VALUE;
    }
    if (getenv("EMULATED_DRY")) {
        return SUCCESS;
    }
    const auto left = a_layout->lines(a, product->transposes_a), right = b_layout->lines(b, !product->transposes_b);
    for (u64 column = 0; column < n; column++) {
        for (u64 row = 0; row < m; row++) {
            float sum = 0.0f;
#pragma omp simd reduction(+ : sum)
            for (u64 index = 0; index < k; index++) {
                sum += left[row * k + index] * right[column * k + index];
            }
            sum *= *alpha;
            sum += *beta == 0.0f ? 0.0f : *beta * read(c_layout->type, c, column * c_layout->stride + row);
            sum += product->epilogue == BIAS ? read(d_layout->type, product->bias, row) : 0.0f;
            write(d_layout->type, d, column * d_layout->stride + row, sum);
        }
    }
    return SUCCESS;
}
}
