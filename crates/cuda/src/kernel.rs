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
    /// An array of so many structures, given one after another, whose members are alike.
    Records(usize, &'a [Named<'a>]),
}

/// What each of [`Argument::Records`] starts at a multiple of. No member may need more.
pub const RECORD_ALIGNMENT: usize = 8;

/// An argument with its name.
pub type Named<'a> = (&'static str, Argument<'a>);

impl Argument<'_> {
    /// Adds what the text of the kernel depends on, if anything.
    #[inline]
    pub fn note_variant(&self, variant: &mut Vec<usize>) {
        match *self {
            Self::Constant(value) => variant.push(value),
            Self::Flag(value) => variant.push(value.into()),
            Self::Stack(weights) => variant.push(crate::weights::kind(weights.format).0),
            Self::Records(count, members) => {
                variant.push(count);
                members[..members.len() / count].iter().for_each(|(_, member)| member.note_variant(variant));
            }
            _ => {}
        }
    }

    fn declare(self, name: &str) -> String {
        match self {
            Self::Constant(value) => format!("constexpr int {name} = {value};\n"),
            Self::Flag(value) => format!("constexpr bool {name} = {value};\n"),
            Self::Word(_) => format!("    u32 {name};\n"),
            Self::Long(_) => format!("    u64 {name};\n"),
            Self::Number(_) => format!("    float {name};\n"),
            Self::Read(_) | Self::Optional(_) => format!("    const float *{name};\n"),
            Self::Write(_) => format!("    float *{name};\n"),
            Self::Words(_) => format!("    u32 *{name};\n"),
            Self::Pointer(values, _) => format!("    {values} *{name};\n"),
            Self::Stack(weights) => format!("    Stack<Format::{}> {name};\n", crate::weights::kind(weights.format).1),
            Self::Value(kind, ..) => format!("    {kind} {name};\n"),
            Self::Records(count, members) => {
                let members = members[..members.len() / count].iter().map(|(name, member)| member.declare(name));
                let members: String = members.collect();
                format!("    struct alignas({RECORD_ALIGNMENT}) {{\n{members}    }} {name}[{count}];\n")
            }
        }
    }
}

impl Kernel {
    /// The whole text of one variant.
    pub fn source<'a>(&self, arguments: impl Iterator<Item = Named<'a>>) -> String {
        let (mut constants, mut members) = (String::new(), String::new());
        for (name, argument) in arguments {
            let is_constant = matches!(argument, Argument::Constant(_) | Argument::Flag(_));
            *(if is_constant { &mut constants } else { &mut members }) += &argument.declare(name);
        }
        format!("{constants}{}struct Arguments {{\n{members}}};\n{}", PRELUDE.concat(), self.sources.concat())
    }
}
