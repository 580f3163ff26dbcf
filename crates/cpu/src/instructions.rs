//! Finds the instruction sets that the processor has.

use std::fmt;

use crate::simd;

/// An instruction set that this processor can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instructions(pub(crate) Set);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Set {
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(simd::Neon),
    Portable(simd::Portable),
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`](crate::simd::Simd) of some [`Instructions`].
macro_rules! with_simd {
    ($instructions:expr, $simd:ident => $body:expr) => {
        match $instructions.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::instructions::Set::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::instructions::Set::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::instructions::Set::Neon($simd) => $body,
            $crate::instructions::Set::Portable($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

impl Instructions {
    /// Every set that this processor can run, the fastest first. The last is the portable one.
    pub fn available() -> Vec<Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            simd::Avx512::detect().map(Set::Avx512),
            #[cfg(target_arch = "x86_64")]
            simd::Avx2::detect().map(Set::Avx2),
            #[cfg(target_arch = "aarch64")]
            simd::Neon::detect().map(Set::Neon),
            Some(Set::Portable(simd::Portable)),
        ];
        sets.into_iter().flatten().map(Self).collect()
    }

    pub(crate) fn best() -> Self {
        Self::available()[0]
    }
}

impl fmt::Display for Instructions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512(_) => "AVX-512 VNNI",
            #[cfg(target_arch = "x86_64")]
            Set::Avx2(_) => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Set::Neon(_) => "NEON",
            Set::Portable(_) => "portable code",
        })
    }
}
