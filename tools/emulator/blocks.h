// What the parts of the driver share.
#pragma once

#include <cstdlib>
#include <string>

#include "machine.h"

// Memory that nothing has written holds this byte: NaN in every float format, and far out of range as an index.
constexpr u8 GARBAGE = 0xff;

// With the real NVRTC no kernel runs, so no memory needs to be written either.
inline const bool IS_DRY = getenv("EMULATED_DRY");

// Runs a kernel's blocks, one after the other. Returns what went wrong, if anything. Calls must not overlap.
std::string run_blocks(const machine::Kernel &kernel, const void *arguments, dim3 grid, size_t shared_bytes);

// Bytes between pages that fault. They start as garbage, and end as near to the page behind as their alignment allows.
class Guarded {
  public:
    Guarded(size_t bytes, size_t alignment);
    Guarded(const Guarded &) = delete;
    ~Guarded();

    // Whether the bytes between the end and that page are still garbage.
    bool is_intact() const;

    // Null if the host has no memory.
    u8 *start = nullptr;
    const size_t bytes;

  private:
    u8 *mapping, *end;
    size_t mapped_bytes;
};
