// A kernel that gives each thread its neighbour's input, with one of the faults that the emulator must not let pass.

enum Fault { NONE, MISALIGNED, FAR_OUTSIDE, OUTSIDE_ARRAY, PAST_SHARED, DEADLOCK, NO_BARRIER, NOT_AWAITED };

KERNEL(faults) {
    __shared__ float passed[THREADS];
    float *own = shared<float>() + 4 * threadIdx.x;
    const float *input = arguments.input + 4 * threadIdx.x + (FAULT == FAR_OUTSIDE) * 4096;
    start_copy(own, input);
    commit_copies();
    await_copies<FAULT == NOT_AWAITED>();
    const float4 direct = *reinterpret_cast<const float4 *>(input + (FAULT == MISALIGNED));
    passed[threadIdx.x + (FAULT == OUTSIDE_ARRAY)] = 2.0f * *own - direct.x;
    own[FAULT == PAST_SHARED ? 4 : 0] = 0.0f;
    if (FAULT == DEADLOCK && threadIdx.x == 3) {
        __syncwarp();
    }
    if (FAULT != NO_BARRIER) {
        __syncthreads();
    }
    arguments.output[threadIdx.x] = passed[(threadIdx.x + 1) % THREADS];
}
