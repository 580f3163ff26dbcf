//! A look inside the layers, for `verify` and for tests.

/// A tensor `[T, hidden]` in a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Point {
    /// What attention reads, after its norm.
    AttentionInput,
    /// What attention adds to the running sum.
    AttentionOutput,
    /// What the feed-forward block reads, after its norm.
    FeedForwardInput,
    /// What the feed-forward block adds to the running sum.
    FeedForwardOutput,
    /// The running sum after the layer.
    Hidden,
}

impl Point {
    /// Every point, in the order of a layer.
    pub const ALL: [Self; 5] =
        [Self::AttentionInput, Self::AttentionOutput, Self::FeedForwardInput, Self::FeedForwardOutput, Self::Hidden];

    /// Its name in reports and dumps.
    pub fn name(self) -> &'static str {
        match self {
            Self::AttentionInput => "attention_input",
            Self::AttentionOutput => "attention_output",
            Self::FeedForwardInput => "feed_forward_input",
            Self::FeedForwardOutput => "feed_forward_output",
            Self::Hidden => "hidden",
        }
    }
}

/// Sees every layer's tensors as a step computes them. The device is waited for each time.
pub trait Probe {
    /// Sees a tensor. The step goes on with whatever `values` holds afterwards.
    fn tensor(&mut self, layer: usize, point: Point, values: &mut [f32]);

    /// Sees a layer's chosen experts and their weights, `[T, k]` each.
    fn routing(&mut self, _layer: usize, _choices: &[u32], _weights: &[f32]) {}
}
