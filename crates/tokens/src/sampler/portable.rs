//! The arithmetic that decides what a seed produces. Changing any of it changes users' results.

/// Steele, Lea and Flood's SplitMix64.
#[derive(Clone, Debug)]
pub(super) struct Generator(pub u64);

impl Generator {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub(super) fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.next()) * u128::from(bound)) >> 64) as u64
    }
}

/// The weight of the likeliest token is 2 to this power.
pub(super) const WEIGHT_BITS: u32 = 40;

/// `exp(x)` for `x <= 0` in fixed point, so that sums of weights do not depend on their order. It uses only
/// operations that IEEE 754 defines to the bit, which the platforms' own `exp` are not.
#[inline]
pub(super) fn weight(x: f32) -> u64 {
    /// Adding this rounds to a whole number and leaves that number in the low bits.
    const ROUND: f32 = (3 << 22) as f32;
    /// The same for a positive `f64`.
    const ROUND_WIDE: f64 = (1u64 << 52) as f64;

    // Below -32 the weight rounds to zero.
    let power = if x > -32.0 { x } else { -32.0 } * std::f32::consts::LOG2_E;
    let shifted = power + ROUND;
    let rest = (power - (shifted - ROUND)) * std::f32::consts::LN_2;
    let taylor = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let fraction = taylor.iter().fold(1.0 / 720.0, |sum, coefficient| sum * rest + coefficient);
    let scale = f32::from_bits((shifted.to_bits() + 127 + WEIGHT_BITS) << 23);
    (f64::from(fraction * scale) + ROUND_WIDE).to_bits() - ROUND_WIDE.to_bits()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_generator_gives_the_published_sequence() {
        let mut generator = Generator(1_234_567);
        let expected = [6_457_827_717_110_365_317, 3_203_168_211_198_807_973, 9_817_491_932_198_370_423];
        assert_eq!([generator.next(), generator.next(), generator.next()], expected);
    }

    #[test]
    fn weights_follow_exp() {
        assert_eq!(weight(0.0), 1 << WEIGHT_BITS);
        assert_eq!(weight(f32::NEG_INFINITY), 0);
        for x in (0..40_000).map(|step| step as f32 * -0.001) {
            let expected = f64::from(x).exp() * (1u64 << WEIGHT_BITS) as f64;
            assert!((weight(x) as f64 - expected).abs() <= 0.5 + 2e-6 * expected, "{x}");
        }
    }
}
