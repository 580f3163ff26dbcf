// A block takes 32 channels through all rows, since it works in place. In each round a warp takes a run of rows, and
// hands its last inputs to the warp after it. A block's warps are a ring: the last one hands over to the next round.
BOUNDED_KERNEL(convolve, 3) {
    constexpr u32 RUN = 16, EARLIER = TAPS - 1, WARPS = THREADS / WARP;
    __shared__ float handed[WARPS][EARLIER][WARP];
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, channel = blockIdx.x * WARP + lane;
    const u32 rows = channel < arguments.channels ? arguments.rows : 0;
    const u64 stride = arguments.channels;

    float taps[TAPS] = {}, window[EARLIER + RUN] = {};
    if (warp * RUN < rows) {
#pragma unroll
        for (u32 tap = 0; tap < TAPS; tap++) {
            taps[tap] = arguments.taps[u64(channel) * TAPS + tap];
        }
    }
    if (warp == 0 && rows > 0) {
#pragma unroll
        for (u32 index = 0; index < EARLIER; index++) {
            window[index] = arguments.history[index * stride + channel];
        }
    }

    for (u32 round = 0; round < arguments.rows; round += WARPS * RUN) {
        const u32 first = round + warp * RUN;
#pragma unroll
        for (u32 index = 0; index < RUN; index++) {
            const u32 row = first + index;
            window[EARLIER + index] = row < rows ? arguments.target[row * stride + channel] : 0.0f;
        }
        __syncthreads();
#pragma unroll
        for (u32 index = 0; index < EARLIER; index++) {
            handed[(warp + 1) % WARPS][index][lane] = window[RUN + index];
        }
        __syncthreads();
        const auto take_over = [&] {
#pragma unroll
            for (u32 index = 0; index < EARLIER; index++) {
                window[index] = handed[warp][index][lane];
            }
        };
        if (warp > 0) {
            take_over();
        }
#pragma unroll
        for (u32 index = 0; index < RUN; index++) {
            if (first + index >= rows) {
                break;
            }
            float sum = 0.0f;
#pragma unroll
            for (u32 tap = 0; tap < TAPS; tap++) {
                sum = fmaf(taps[tap], window[index + tap], sum);
            }
            arguments.target[(first + index) * stride + channel] = silu(sum);
            if (first + index == rows - 1) {
#pragma unroll
                for (u32 kept = 0; kept < EARLIER; kept++) {
                    arguments.history[kept * stride + channel] = window[index + 1 + kept];
                }
            }
        }
        if (warp == 0) {
            take_over();
        }
    }
}
