// Fused products through Metal 4's TensorOps, in BF16 and in int8. Its twin in WGSL is `operations/strips.wgsl`.
//
// A threadgroup multiplies VECTORS vectors by ROWS rows, both read where they lie. The host includes the headers, and
// declares the constants, `Arguments` and PARAMETERS. A tensor `name` starts at `name_window[arguments.name_start]`.

#if __METAL_VERSION__ < 400
#error "TensorOps need version 4.0 of the language"
#endif

using namespace mpp::tensor_ops;

// See `Ending`.
enum : uint { STORE, SCALE, ACCUMULATE, SWIGLU, GATE };

// The vectors come in FP16 with a scale each, or as codes. TensorOps refuse elements that are `const`.
#if IS_BF16
using Activation = half;
using Weight = bfloat;
using Sum = float;
#else
using Activation = int8_t;
using Weight = int8_t;
using Sum = int32_t;
#endif

// Eight threads share a head, and so many heads pass through threadgroup memory at once.
constexpr constant uint LANES = 8;
constexpr constant uint STRIP = THREADS / LANES;
constexpr constant uint STRIP_STRIDE = ROWS + 8;

// The first vector and row of a tile. Neighbours share their weights, and a band's vectors stay in the cache meanwhile.
inline uint2 corner_of(uint workgroup, constant Arguments &arguments) {
    const uint band_tiles = arguments.band * ((arguments.rows + ROWS - 1) / ROWS);
    const uint first = workgroup / band_tiles * arguments.band;
    const uint height = min(arguments.band, (arguments.vectors + VECTORS - 1) / VECTORS - first);
    const uint tile = workgroup % band_tiles;
    return uint2((first + tile % height) * VECTORS, tile / height * ROWS);
}

// Rounds a value here and now, so that fast math cannot merge it into the next operation.
inline float settled(float value, constant Arguments &arguments) {
    return as_type<float>(as_type<uint>(value) ^ (arguments.first_workgroup >> 31));
}

inline float silu(float x) {
    return precise::divide(x, 1.0f + precise::exp(min(-x, 80.0f)));
}

// LINES lines of `length` columns, which start `stride` apart. Extents go innermost first.
template <int LINES, typename Element>
inline auto lines_at(device Element *start, uint length, uint stride) {
    const auto extents = dextents<int32_t, 2>(int32_t(length), LINES);
    const array<int32_t, 2> strides = {1, int32_t(stride)};
    tensor<device Element, dextents<int32_t, 2>, tensor_inline> lines(start, extents, strides);
    return lines.template slice<dynamic_extent, LINES>(0, 0);
}

// Normalises and turns the head in `line`, as one of its LANES threads. Every thread must call it.
inline void treat_head(threadgroup float *line, uint lane, device const float *gain, device const float *angles,
                       constant Arguments &arguments) {
    if (arguments.normalised != 0) {
        float squares = 0.0f;
        for (uint channel = lane; channel < ROWS; channel += LANES) {
            squares = fma(line[channel], line[channel], squares);
        }
        for (ushort distance = 1; distance < LANES; distance *= 2) {
            squares += simd_shuffle_xor(squares, distance);
        }
        const float inverse = precise::rsqrt(squares / float(ROWS) + arguments.epsilon);
        for (uint channel = lane; channel < ROWS; channel += LANES) {
            line[channel] *= inverse * (arguments.weighted != 0 ? gain[channel] : 1.0f);
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint pair = lane; pair < arguments.pairs; pair += LANES) {
        const float cosine = angles[pair], sine = angles[arguments.pairs + pair];
        const float real = line[pair], imaginary = line[arguments.pairs + pair];
        line[pair] = real * cosine - imaginary * sine;
        line[arguments.pairs + pair] = imaginary * cosine + real * sine;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
}

kernel void tensor_product(PARAMETERS, uint3 position [[threadgroup_position_in_grid]],
                           uint thread_index [[thread_index_in_threadgroup]]) {
    // A tile that would pass an end is moved back, and leaves alone what belongs to its neighbour. So no edge is
    // checked in the product. Fewer vectors than a tile come only in a buffer with room for one.
    const uint2 corner = corner_of(arguments.first_workgroup + position.x, arguments);
    const uint first_vector = min(corner.x, max(arguments.vectors, VECTORS) - VECTORS);
    const uint first_row = min(corner.y, arguments.rows - ROWS);
    const uint columns = arguments.columns;
    const uint spans = (columns + arguments.span - 1) / arguments.span;
    const uint input_stride = arguments.input_width * uint(4 / sizeof(Activation));
    device Activation *vectors = (device Activation *)(input_window + arguments.input_start);
    device Weight *rows = (device Weight *)(codes + arguments.codes_start / 4);
    vectors += first_vector * input_stride;
    rows += first_row * columns;

    constexpr auto descriptor = matmul2d_descriptor(int(VECTORS), int(ROWS), static_cast<int>(dynamic_extent), false,
                                                    true, false, matmul2d_descriptor::mode::multiply_accumulate);
    matmul2d<descriptor, execution_simdgroups<THREADS / 32>> product;
    auto left = lines_at<int(VECTORS)>(vectors, columns, input_stride);
    auto right = lines_at<int(ROWS)>(rows, columns, columns);
    auto sums = product.get_destination_cooperative_tensor<decltype(left), decltype(right), Sum>();
    // These hold the bits of floats, since only a tensor of the same type is sure to be laid out like the sums.
    auto totals = product.get_destination_cooperative_tensor<decltype(left), decltype(right), Sum>();

    for (uint span = 0; span < (SPANNED ? spans : 1); span++) {
        const uint first = span * arguments.span, length = min(arguments.span, columns - first);
        auto span_left = lines_at<int(VECTORS)>(vectors + first, length, input_stride);
        auto span_right = lines_at<int(ROWS)>(rows + first, length, columns);
#pragma clang loop unroll(full)
        for (ushort index = 0; index < sums.get_capacity(); index++) {
            if (sums.is_valid_element(index)) sums[index] = Sum(0);
        }
        product.run(span_left, span_right, sums);
#pragma clang loop unroll(full)
        for (ushort index = 0; index < sums.get_capacity(); index++) {
            if (!sums.is_valid_element(index)) continue;
            const uint vector = first_vector + uint(sums.get_multidimensional_index(index)[1]);
            const float scale = vector_scales_window[arguments.vector_scales_start + vector * spans + span];
            const float so_far = span == 0 ? 0.0f : as_type<float>(Sum(totals[index]));
            totals[index] = as_type<Sum>(so_far + settled(float(sums[index]) * scale, arguments));
        }
    }

#pragma clang loop unroll(full)
    for (ushort index = 0; index < totals.get_capacity(); index++) {
        if (!totals.is_valid_element(index)) continue;
        const auto place = totals.get_multidimensional_index(index);
        const uint vector = first_vector + uint(place[1]), row = first_row + uint(place[0]);
        const uint channel = arguments.first_row + row;
        float fresh = as_type<float>(Sum(totals[index]));
        if (!IS_BF16) fresh = settled(fresh * as_type<float>(scales[arguments.scales_start / 4 + row]), arguments);
        if (arguments.biased != 0) fresh += bias_window[arguments.bias_start + channel];
        if (HEADS) totals[index] = as_type<Sum>(fresh);
        if (HEADS || vector < corner.x || vector >= arguments.vectors || row < corner.y) continue;

        device float *output = output_window + arguments.output_start + vector * arguments.output_width + channel;
        if (arguments.ending == SCALE) {
            fresh *= arguments.factor;
        } else if (arguments.ending == ACCUMULATE) {
            fresh += *output;
        } else if (arguments.ending == SWIGLU) {
            fresh *= silu(*output);
        } else if (arguments.ending == GATE) {
            const uint choice = arguments.entries > 1 ? choices_window[arguments.choices_start + vector] : 0;
            const uint entry = min(choice, arguments.entries - 1) * arguments.output_width;
            fresh = fma(gates_window[arguments.gates_start + entry + channel], fresh, *output);
        }
        *output = fresh;
    }

#if HEADS
    // The tile is one head. Where there are three parts, queries, keys and values take turns.
    threadgroup float strip[STRIP * STRIP_STRIDE];
    const uint head = (arguments.first_row + first_row) / ROWS, part = head % arguments.parts;
    device const float *gain = query_gain_window + arguments.query_gain_start;
    if (part == 1) gain = key_gain_window + arguments.key_gain_start;
    device float *heads = output_window + arguments.output_start;
    if (part == 1) heads = keys_window + arguments.keys_start;
    if (part == 2) heads = values_window + arguments.values_start;

    for (uint first = 0; first < VECTORS; first += STRIP) {
        threadgroup_barrier(mem_flags::mem_threadgroup);
#pragma clang loop unroll(full)
        for (ushort index = 0; index < totals.get_capacity(); index++) {
            if (!totals.is_valid_element(index)) continue;
            const auto place = totals.get_multidimensional_index(index);
            const uint slot = uint(place[1]) - first;
            if (slot < STRIP) strip[slot * STRIP_STRIDE + uint(place[0])] = as_type<float>(Sum(totals[index]));
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);

        const uint lane = thread_index % LANES, vector = first_vector + first + thread_index / LANES;
        threadgroup float *line = strip + thread_index / LANES * STRIP_STRIDE;
        const uint first_angle = arguments.angles_start + 2 * arguments.pairs * min(vector, arguments.vectors - 1);
        if (part < 2) treat_head(line, lane, gain, angles_window + first_angle, arguments);
        if (vector >= corner.x && vector < arguments.vectors) {
            for (uint channel = lane; channel < ROWS; channel += LANES) {
                heads[vector * arguments.output_width + head / arguments.parts * ROWS + channel] = line[channel];
            }
        }
    }
#endif
}
