//! Finds the neighbours among a half block's parts that one kernel can do together.
//!
//! What passes between them lies in the half's scratch, which is left undefined, and so is never stored.

use dipper_ops::operations::{
    Activation, Add, AddBias, Affine, Epilogue, GatedAdd, Glu, Heads, Linear, ModulatedNorm, Projection, Quantise,
};
use dipper_ops::{Arithmetic, Operation, Result, Tensor};

use super::fused_product::{Ending, FusedProduct, Input};
use super::quantise;
use crate::Gpu;

/// One kernel in the place of several operations.
#[allow(clippy::large_enum_variant, reason = "it lives on the stack for one call")]
pub enum Fusion {
    QuantisedNorm(ModulatedNorm, Quantise),
    Product(FusedProduct),
}

impl Fusion {
    /// The fusion that `parts` start with, and the number of those that it stands for.
    pub fn find(gpu: &Gpu, parts: &[Operation]) -> Option<(Self, usize)> {
        let (fusion, count) = match parts {
            [Operation::ModulatedNorm(norm), Operation::Quantise(quantise), later @ ..] => {
                let is_private = quantise.input == norm.output && !is_read_again(norm.output, later);
                is_private.then_some((Self::QuantisedNorm(*norm, *quantise), 2))?
            }
            _ => {
                let (product, start) = product(parts)?;
                let (product, end) = ended(product, &parts[start..])?;
                product.suits(gpu).then_some((Self::Product(product), start + end))?
            }
        };
        let is_plain = parts[..count].iter().any(|part| gpu.options.is_plain(part));
        (gpu.options.arithmetic == Arithmetic::Fast && !is_plain).then_some((fusion, count))
    }

    pub fn record(&self, gpu: &mut Gpu) -> Result<()> {
        match self {
            Self::QuantisedNorm(norm, quantise) => quantise::record_with_norm(gpu, norm, quantise),
            Self::Product(product) => product.record(gpu),
        }
    }
}

/// Whether a projection in another format takes the normalised rows, before the next chunk replaces them.
fn is_read_again(normalised: Tensor, later: &[Operation]) -> bool {
    later.iter().take_while(|part| !matches!(part, Operation::ModulatedNorm(_))).any(|part| match part {
        Operation::Affine(Affine { input, .. })
        | Operation::Linear(Linear { input, .. })
        | Operation::Quantise(Quantise { input, .. }) => *input == normalised,
        _ => false,
    })
}

/// The product that `parts` start with, if it only stores its sums, and the number of parts that it takes.
fn product(parts: &[Operation]) -> Option<(FusedProduct, usize)> {
    let of_values = |input, projection, output| {
        let ending = Ending::Plain(Epilogue::Store);
        (FusedProduct { input: Input::Values(input), projection, ending, output }, 1)
    };
    Some(match *parts {
        [Operation::QuantisedLinear(linear), ref later @ ..] if linear.epilogue == Epilogue::Store => {
            let mut product = FusedProduct::from(&linear);
            if let [Operation::AddBias(AddBias { bias, target }), ..] = *later {
                product.projection.bias = (target == linear.output).then_some(bias);
            }
            (product, 1 + usize::from(product.projection.bias.is_some()))
        }
        [Operation::Linear(Linear { input, weights, epilogue: Epilogue::Store, output }), ..] => {
            of_values(input, Projection { weights, bias: None }, output)
        }
        [Operation::Affine(Affine { input, weights, bias, output }), ..] => {
            of_values(input, Projection { weights, bias: Some(bias) }, output)
        }
        _ => return None,
    })
}

/// The product with the ending that `later` starts with, and the number of parts that the ending takes.
fn ended(product: FusedProduct, later: &[Operation]) -> Option<(FusedProduct, usize)> {
    let sums = product.output;
    let (ending, output, count) = match *later {
        [Operation::Add(Add { input, scale: 1.0, target }), ..] if input == sums => {
            (Ending::Plain(Epilogue::Accumulate), target, 1)
        }
        [Operation::GatedAdd(GatedAdd { input, gates, target }), ..] if input == sums => {
            (Ending::Gate(gates), target, 1)
        }
        [Operation::Glu(Glu { gate, up, activation: Activation::Silu }), ..] if up == sums => (Ending::Swiglu, gate, 1),
        [Operation::Heads(like), Operation::Heads(keys), Operation::Heads(values), ..]
            if take_turns(sums, &[like, keys, values]) && are_queries_keys_and_values([like, keys, values]) =>
        {
            (Ending::Heads { like, others: Some([keys, values]) }, like.output, 3)
        }
        [Operation::Heads(like), ..] if take_turns(sums, &[like]) => {
            (Ending::Heads { like, others: None }, like.output, 1)
        }
        _ => return product.projection.bias.map(|_| (product, 0)),
    };
    Some((FusedProduct { ending, output, ..product }, count))
}

/// Whether these take all the heads of `sums`, one each in turn.
fn take_turns(sums: Tensor, parts: &[Heads]) -> bool {
    let width = parts[0].head_width();
    parts.iter().enumerate().all(|(index, heads)| {
        heads.input == sums
            && [heads.head_width(), heads.first, heads.stride] == [width, index * width, parts.len() * width]
            && heads.heads * heads.stride == sums.width()
    })
}

/// Whether the first two differ only in their gains, and the third is only copied.
fn are_queries_keys_and_values(parts: [Heads; 3]) -> bool {
    let [queries, keys, values] =
        parts.map(|heads| (heads.norm.map(|norm| (norm.weight.is_some(), norm.epsilon)), heads.angles));
    queries == keys && values == (None, None)
}
