//! Kernels and their arguments.
//!
//! A launch lists its arguments by name, and the kernel's `struct Arguments` and its constants are written from that
//! same list, so host and device cannot disagree. A kernel's file defines `KERNEL(entry) { … }`, which reads `arguments`.

use dipper_ops::{Tensor, Weights};

use crate::driver::Address;

/// What every kernel's text begins with, after its constants.
const PRELUDE: [&str; 3] = [include_str!("hardware.cuh"), include_str!("math.cuh"), include_str!("formats.cuh")];

/// A function in CUDA C++. Every launch of it must give arguments of the same names and kinds, in the same order.
pub struct Kernel {
    /// The entry function.
    pub entry: &'static str,
    /// The files that it needs beside the prelude, then its own.
    pub sources: &'static [&'static str],
}

/// An argument, and what it declares for a kernel under its `name`.
#[derive(Clone, Copy)]
pub enum Argument<'a> {
    /// `constexpr int name`. Each value is compiled on its own. `THREADS` is the size of a block.
    Constant(usize),
    /// `constexpr bool name`, likewise.
    Flag(bool),
    /// `u32 name` in `arguments`, as all that follow are. Sizes whose products can pass 2³² must be widened there.
    Word(usize),
    /// `u64 name`
    Long(usize),
    /// `float name`
    Number(f32),
    /// `const float *name`
    Read(Tensor),
    /// The same, or null.
    Optional(Option<Tensor>),
    /// `float *name`
    Write(Tensor),
    /// `u32 *name`, or null.
    Words(Option<Tensor>),
    /// A pointer to values of this type: into the workspace, or into scratch that is used in its own way.
    Pointer(&'static str, Address),
    /// `Stack<format> name`. Each format is compiled on its own.
    Stack(Weights),
    /// A value of a type of the prelude's, with its alignment and its bytes.
    Value(&'static str, usize, &'a [u8]),
}

/// An argument with its name.
pub type Named<'a> = (&'static str, Argument<'a>);

impl Argument<'_> {
    /// What the text of the kernel depends on, if anything.
    pub fn variant(self) -> Option<usize> {
        match self {
            Self::Constant(value) => Some(value),
            Self::Flag(value) => Some(value.into()),
            Self::Stack(weights) => Some(weights.format as usize),
            _ => None,
        }
    }
}

impl Kernel {
    /// The whole text of one variant.
    pub fn source<'a>(&self, arguments: impl Iterator<Item = Named<'a>>) -> String {
        let (mut constants, mut members) = (String::new(), String::new());
        for (name, argument) in arguments {
            match argument {
                Argument::Constant(value) => constants += &format!("constexpr int {name} = {value};\n"),
                Argument::Flag(value) => constants += &format!("constexpr bool {name} = {value};\n"),
                Argument::Word(_) => members += &format!("    u32 {name};\n"),
                Argument::Long(_) => members += &format!("    u64 {name};\n"),
                Argument::Number(_) => members += &format!("    float {name};\n"),
                Argument::Read(_) | Argument::Optional(_) => members += &format!("    const float *{name};\n"),
                Argument::Write(_) => members += &format!("    float *{name};\n"),
                Argument::Words(_) => members += &format!("    u32 *{name};\n"),
                Argument::Pointer(values, _) => members += &format!("    {values} *{name};\n"),
                Argument::Stack(weights) => members += &format!("    Stack<Format::{:?}> {name};\n", weights.format),
                Argument::Value(kind, ..) => members += &format!("    {kind} {name};\n"),
            }
        }
        format!("{constants}{}struct Arguments {{\n{members}}};\n{}", PRELUDE.concat(), self.sources.concat())
    }
}
