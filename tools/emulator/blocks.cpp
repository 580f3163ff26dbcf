// Runs a block's threads as fibres.
//
// A warp runs as far as it can before the next one starts, and a lane until it must wait. Launches take turns at doing
// so upwards and downwards. Thus a missing barrier gives wrong numbers, where the hardware might hide it.

#include "blocks.h"

#include <algorithm>
#include <csetjmp>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <sys/mman.h>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;
u8 *machine::dynamic_memory;

// Saves this stack in `from` and continues on `to`, by the System V convention for x86-64.
extern "C" void switch_stacks(void **from, void *to);
asm(R"(
    .text
switch_stacks:
    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
    ret
)");

Guarded::Guarded(size_t bytes, size_t alignment) : bytes(bytes) {
    constexpr size_t PAGE = 4096, GUARD = 16 << 20, MOST_GARBAGE = 16 << 20;
    const size_t padded = (bytes + alignment - 1) / alignment * alignment, pages = (padded + PAGE - 1) / PAGE * PAGE;
    mapped_bytes = pages + 2 * GUARD;
    mapping = static_cast<u8 *>(mmap(nullptr, mapped_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (mapping != MAP_FAILED && mprotect(mapping + GUARD, pages, PROT_READ | PROT_WRITE) == 0) {
        end = mapping + GUARD + pages;
        start = end - padded;
        // Most of a large allocation stays untouched, and so costs nothing.
        memset(mapping + GUARD, GARBAGE, IS_DRY ? 0 : std::min(pages, MOST_GARBAGE));
        std::fill(start + bytes, end, GARBAGE);
    }
}

Guarded::~Guarded() { munmap(mapping, mapped_bytes); }

bool Guarded::is_intact() const {
    return std::all_of(start + bytes, end, [](u8 byte) { return byte == GARBAGE; });
}

namespace {

constexpr u32 MOST_THREADS = 1024;
// Not a round number, or all stacks would compete for the same cache lines.
constexpr size_t STACK_BYTES = (256 << 10) + 320;

struct Copy {
    void *target;
    u32 bytes, group;
    u8 values[16];
};

struct Thread {
    void *stack;
    // The meeting of its warp that it waits at.
    u32 mask;
    machine::Combine *combine;
    std::vector<Copy> copies;
    u32 groups;
};

// Sets of lanes. One that lives and is neither ready nor meeting its warp waits for the block.
struct Warp {
    u32 live, ready, meeting;
    void *slots[32];
};

alignas(16) u8 stacks[MOST_THREADS][STACK_BYTES];
Thread threads[MOST_THREADS];
Warp warps[MOST_THREADS / 32];
void *scheduler;
bool is_downwards;
u32 votes, last_votes;

const machine::Kernel *kernel;
const void *arguments;
size_t dynamic_bytes;

thread_local bool is_in_kernel;
sigjmp_buf escape;
char failure[512];
struct sigaction other_handler;

// Lets the next ready lane of a warp run, or else the scheduler.
void pass_on(void **from, u32 warp) {
    u32 &ready = warps[warp].ready;
    if (!ready) {
        return switch_stacks(from, scheduler);
    }
    const u32 lane = is_downwards ? 31 - __builtin_clz(ready) : __builtin_ctz(ready);
    ready &= ~(1u << lane);
    threadIdx.x = 32 * warp + lane;
    switch_stacks(from, threads[threadIdx.x].stack);
}

void wait() { pass_on(&threads[threadIdx.x].stack, threadIdx.x / 32); }

void run_thread() {
    kernel->run(arguments);
    warps[threadIdx.x / 32].live &= ~(1u << threadIdx.x % 32);
    wait();
}

// Ends the meetings that all their lanes have come to.
void end_meetings(Warp &warp, const Thread *lanes) {
    for (u32 rest = warp.meeting; rest;) {
        const Thread &first = lanes[__builtin_ctz(rest)];
        u32 present = 0;
        for (u32 lane = 0; lane < 32; lane++) {
            present |= u32(lanes[lane].mask == first.mask && lanes[lane].combine == first.combine) << lane;
        }
        present &= rest;
        rest &= ~present;
        if (present == (first.mask & warp.live)) {
            if (first.combine) {
                first.combine(warp.slots, present);
            }
            warp.meeting &= ~present;
            warp.ready |= present;
        }
    }
}

void run_block() {
    const u32 warp_count = (blockDim.x + 31) / 32;
    std::fill_n(warps, warp_count, Warp{});
    std::fill(kernel->shared_start, kernel->shared_end, GARBAGE);
    std::fill_n(machine::dynamic_memory, dynamic_bytes, GARBAGE);
    for (u32 index = 0; index < blockDim.x; index++) {
        // Six registers, where to go, and the place of a return address.
        void **frame = reinterpret_cast<void **>(stacks[index] + STACK_BYTES) - 8;
        frame[6] = reinterpret_cast<void *>(run_thread);
        threads[index].stack = frame;
        threads[index].copies.clear();
        warps[index / 32].live |= 1u << index % 32;
    }
    for (bool is_alive = true; is_alive;) {
        is_alive = false;
        votes = 0;
        for (u32 turn = 0; turn < warp_count; turn++) {
            const u32 index = is_downwards ? warp_count - 1 - turn : turn;
            Warp &warp = warps[index];
            for (warp.ready = warp.live; warp.ready; end_meetings(warp, threads + 32 * index)) {
                pass_on(&scheduler, index);
            }
            if (warp.meeting) {
                machine::fail("a deadlock: lanes %08x wait for others of their warp that do not come", warp.meeting);
            }
            is_alive |= warp.live != 0;
        }
        last_votes = votes;
    }
}

void on_fault(int, siginfo_t *fault, void *) {
    if (is_in_kernel) {
        machine::fail("an access outside any allocation, at %p", fault->si_addr);
    }
    // The fault happens again, and reaches whoever handled it before.
    sigaction(SIGSEGV, &other_handler, nullptr);
}

} // namespace

std::string run_blocks(const machine::Kernel &launched, const void *its_arguments, dim3 grid, size_t shared_bytes) {
    const Guarded shared(shared_bytes, 1024);
    kernel = &launched, arguments = its_arguments, dynamic_bytes = shared_bytes, machine::dynamic_memory = shared.start;
    gridDim = grid, blockDim = {launched.threads, 1, 1};
    is_downwards = !is_downwards;
    failure[0] = 0;

    struct sigaction handler = {};
    handler.sa_sigaction = on_fault;
    handler.sa_flags = SA_SIGINFO | SA_NODEFER;
    sigaction(SIGSEGV, &handler, &other_handler);
    is_in_kernel = true;
    if (sigsetjmp(escape, 0) == 0) {
        const u64 count = u64(grid.x) * grid.y * grid.z;
        for (u64 turn = 0; turn < count; turn++) {
            const u64 index = is_downwards ? count - 1 - turn : turn;
            blockIdx = {u32(index % grid.x), u32(index / grid.x % grid.y), u32(index / grid.x / grid.y)};
            run_block();
        }
        if (!shared.is_intact()) {
            machine::fail("a write past the dynamic shared memory, in this block or an earlier one");
        }
    }
    is_in_kernel = false;
    sigaction(SIGSEGV, &other_handler, nullptr);
    return failure;
}

void machine::fail(const char *format, ...) {
    const int used = snprintf(failure, sizeof failure, "block (%u, %u, %u), thread %u: ", blockIdx.x, blockIdx.y,
                              blockIdx.z, threadIdx.x);
    va_list values;
    va_start(values, format);
    vsnprintf(failure + used, sizeof failure - used, format, values);
    va_end(values);
    siglongjmp(escape, 1);
}

u32 machine::meet_block(bool vote) {
    votes += vote;
    wait();
    return last_votes;
}

void machine::meet_warp(u32 mask, void *slot, Combine *combine) {
    const u32 lane = threadIdx.x % 32;
    if (!(mask >> lane & 1)) {
        fail("a lane is not in its own mask, %08x", mask);
    }
    threads[threadIdx.x].mask = mask;
    threads[threadIdx.x].combine = combine;
    warps[threadIdx.x / 32].slots[lane] = slot;
    warps[threadIdx.x / 32].meeting |= 1u << lane;
    wait();
}

void machine::check_shared(const void *pointer, u32 bytes) {
    const u8 *start = static_cast<const u8 *>(pointer);
    const auto is_within = [&](const u8 *first, const u8 *end) { return first <= start && start + bytes <= end; };
    if (!is_within(dynamic_memory, dynamic_memory + dynamic_bytes) &&
        !is_within(kernel->shared_start, kernel->shared_end)) {
        fail("%p is outside shared memory, whose dynamic part is %zu B at %p", start, dynamic_bytes, dynamic_memory);
    }
    if (reinterpret_cast<size_t>(pointer) % bytes) {
        fail("a misaligned access to %u bytes of shared memory, at %p", bytes, pointer);
    }
}

void machine::start_copy(void *target, const void *source, u32 bytes, u32 real_bytes) {
    check_shared(target, bytes);
    if (real_bytes && reinterpret_cast<size_t>(source) % bytes) {
        fail("a misaligned copy of %u bytes, from %p", bytes, source);
    }
    Thread &thread = threads[threadIdx.x];
    thread.copies.push_back({target, bytes, thread.groups, {}});
    std::copy_n(static_cast<const u8 *>(source), real_bytes, thread.copies.back().values);
    memset(target, GARBAGE, bytes);
}

void machine::commit_copies() { threads[threadIdx.x].groups++; }

void machine::await_copies(u32 pending) {
    Thread &thread = threads[threadIdx.x];
    auto copy = thread.copies.begin();
    for (; copy != thread.copies.end() && thread.groups - copy->group > pending; ++copy) {
        memcpy(copy->target, copy->values, copy->bytes);
    }
    thread.copies.erase(thread.copies.begin(), copy);
}

// What the compiler's checks call.

struct SourceLine {
    const char *file;
    u32 line;
};

extern "C" void __ubsan_handle_type_mismatch_v1_abort(const SourceLine *place, void *pointer) {
    machine::fail("a misaligned access at %p, in %s:%u", pointer, place->file, place->line);
}

extern "C" void __ubsan_handle_out_of_bounds_abort(const SourceLine *place, long index) {
    machine::fail("index %ld is outside its array, in %s:%u", index, place->file, place->line);
}
