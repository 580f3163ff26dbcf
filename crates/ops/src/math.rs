//! The arithmetic that the references are made of.
//!
//! These functions use only operations that IEEE 754 defines to the bit, so any device can repeat them. They have no
//! branches and are always inlined, so the CPU back end gets vector code by calling them from its own loops.

/// The number of running sums in a dot product.
pub const LANES: usize = 32;

/// `Σ left·right`. Element `i` is added to lane `i % 32` by a fused multiply-add, then [`sum_lanes`] adds the lanes.
#[inline(always)]
pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    assert_eq!(left.len(), right.len());
    let ((left_blocks, left_rest), (right_blocks, right_rest)) =
        (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
    let mut lanes = [0.0f32; LANES];
    for (left, right) in left_blocks.iter().zip(right_blocks) {
        for lane in 0..LANES {
            lanes[lane] = left[lane].mul_add(right[lane], lanes[lane]);
        }
    }
    // If the compiler sees what follows, which is scalar, it makes the loop above scalar too.
    let mut lanes = std::hint::black_box(lanes);
    for ((sum, left), right) in lanes.iter_mut().zip(left_rest).zip(right_rest) {
        *sum = left.mul_add(*right, *sum);
    }
    sum_lanes(lanes)
}

/// Runs `work`, which must be `#[inline(always)]`, with x86's instruction for fused multiply-adds if it has one. Without
/// it each is a call into the C library, which gives the same bits ten times as slowly.
#[inline(always)]
pub(crate) fn with_fma(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("fma") {
        #[target_feature(enable = "fma")]
        fn run(work: impl FnOnce()) {
            work();
        }
        // SAFETY: the processor has the instruction.
        return unsafe { run(work) };
    }
    work();
}

/// `Σ values`, in the order of [`dot`].
#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    let mut lanes = [0.0f32; LANES];
    for block in values.chunks(LANES) {
        for (sum, value) in lanes.iter_mut().zip(block) {
            *sum += value;
        }
    }
    sum_lanes(lanes)
}

/// Adds the upper half of the lanes to the lower half until one is left.
#[inline(always)]
pub fn sum_lanes(mut lanes: [f32; LANES]) -> f32 {
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    lanes[0]
}

/// `1 / sqrt(mean(values²) + epsilon)`.
#[inline(always)]
pub fn inverse_rms(values: &[f32], epsilon: f32) -> f32 {
    1.0 / (dot(values, values) / values.len() as f32 + epsilon).sqrt()
}

/// Adding this to a float below 2²² rounds it to an integer, which then stands in the sum's low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// Splits `eˣ` into `(2ⁿ, q)` with `eˣ = 2ⁿ·(1 + q)`, for `x` within ±88.
#[inline(always)]
fn exp_parts(x: f32) -> (f32, f32) {
    // ln 2 in two parts. The first has so few bits that its product with n is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let r = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, x));
    // Taylor's series to r⁷, whose remainder is below 6e-9 for |r| ≤ ln 2 / 2.
    let mut series = 1.0f32 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5] {
        series = series.mul_add(r, coefficient);
    }
    (f32::from_bits(shifted.to_bits().wrapping_add(127) << 23), series.mul_add(r * r, r))
}

/// `eˣ`. It is 0 below −87, where results would be subnormal, and stays finite above 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let (power, fraction) = exp_parts(x.clamp(-87.0, 88.0));
    if x < -87.0 { 0.0 } else { power * (1.0 + fraction) }
}

/// The hyperbolic tangent, through `e²ˣ − 1` so that it keeps its precision near 0.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let (power, fraction) = exp_parts(2.0 * x.clamp(-10.0, 10.0));
    let exp_minus_one = power.mul_add(fraction, power - 1.0);
    exp_minus_one / (exp_minus_one + 2.0)
}

/// The logistic function.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// `x·sigmoid(x)`.
#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// `x/2 · (1 + erf(x/√2))`, with Abramowitz and Stegun's formula 7.1.26 for `erf`, which is within 1.5e-7.
#[inline(always)]
pub fn gelu(x: f32) -> f32 {
    let z = x.abs() * std::f32::consts::FRAC_1_SQRT_2;
    let t = 1.0 / z.mul_add(0.327_591_1, 1.0);
    let mut series = 1.061_405_4_f32;
    for coefficient in [-1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = series.mul_add(t, coefficient);
    }
    let tail = 0.5 * (series * t) * exp(-(z * z));
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

/// `x/2 · (1 + tanh(√(2/π) · (x + 0.044715x³)))`, written with the sigmoid, which keeps its precision below 0.
#[inline(always)]
pub fn gelu_tanh(x: f32) -> f32 {
    x * sigmoid(x * (x * x).mul_add(0.071_354_814, 1.595_769_2))
}

/// `sin²x`, within 3e-7 for `|x|` up to 100,000.
#[inline(always)]
pub fn sine_squared(x: f32) -> f32 {
    const PI_LOW: f32 = -8.742_278e-8;
    let turns = x.mul_add(std::f32::consts::FRAC_1_PI, ROUNDER) - ROUNDER;
    // Beyond 2²² turns the rest is noise, and the clamp keeps it finite.
    let r = turns.mul_add(-PI_LOW, turns.mul_add(-std::f32::consts::PI, x)).clamp(-2.0, 2.0);
    // Taylor's series to r¹³, whose remainder is below 1e-9 for |r| ≤ π/2.
    let mut series = 1.0f32 / 6_227_020_800.0;
    for coefficient in [-1.0 / 39_916_800.0, 1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0] {
        series = series.mul_add(r * r, coefficient);
    }
    let sine = series.mul_add(r * r * r, r);
    sine * sine
}

/// `ln(1 + eˣ)`, as `max(x, 0) + 2·artanh(t / (2 + t))` with `t = e^−|x|`.
#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    let t = exp(-x.abs());
    let ratio = t / (2.0 + t);
    let mut series = 1.0f32 / 15.0;
    for coefficient in [1.0 / 13.0, 1.0 / 11.0, 1.0 / 9.0, 1.0 / 7.0, 1.0 / 5.0, 1.0 / 3.0, 1.0] {
        series = series.mul_add(ratio * ratio, coefficient);
    }
    (2.0 * ratio).mul_add(series, x.max(0.0))
}

/// Widens a BF16 value.
#[inline(always)]
pub fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Rounds a finite value to the nearest BF16, ties to even.
#[inline(always)]
pub fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    fn largest_relative_error(ours: fn(f32) -> f32, truth: fn(f64) -> f64) -> f64 {
        let wide = (-80_000..80_000).map(|step| step as f32 * 1e-3 + 1e-4);
        let small = (1..30).map(|power| 0.37f32.powi(power));
        wide.chain(small).map(|x| (f64::from(ours(x)) / truth(f64::from(x)) - 1.0).abs()).fold(0.0, f64::max)
    }

    #[test]
    fn functions_are_within_a_few_units_of_the_last_place() {
        assert!(largest_relative_error(exp, f64::exp) < 1.2e-7);
        assert!(largest_relative_error(tanh, f64::tanh) < 2.5e-7);
        assert!(largest_relative_error(sigmoid, |x| 1.0 / (1.0 + (-x).exp())) < 2.5e-7);
        assert!(largest_relative_error(softplus, |x| x.exp().ln_1p()) < 3.5e-7);
    }

    #[test]
    fn activations_are_close_to_their_definitions() {
        let largest_error = |ours: fn(f32) -> f32, truth: fn(f64) -> f64, limit: f32| {
            let points = (-4000..4000).map(|step| step as f32 / 4000.0 * limit);
            points.map(|x| (f64::from(ours(x)) - truth(f64::from(x))).abs()).fold(0.0, f64::max)
        };
        let normal_share = |x: f64| {
            let density = |step: i32| (-((f64::from(step) + 0.5) * x / 2000.0).powi(2) / 2.0).exp();
            x * (0.5 + (0..2000).map(density).sum::<f64>() * x / 2000.0 / std::f64::consts::TAU.sqrt())
        };
        let cubic = |x: f64| x / 2.0 * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh());
        assert!(largest_error(gelu, normal_share, 6.0) < 6e-7);
        assert!(largest_error(gelu_tanh, cubic, 6.0) < 8e-7);
        assert!([7.0, 1e5].iter().all(|limit| largest_error(sine_squared, |x| x.sin().powi(2), *limit) < 3e-7));
    }

    #[test]
    fn extremes_saturate_and_nan_spreads() {
        assert_eq!((exp(f32::NEG_INFINITY), exp(0.0)), (0.0, 1.0));
        assert_eq!((tanh(1e30), tanh(-1e30), sigmoid(1e30)), (1.0, -1.0, 1.0));
        assert!(sigmoid(-1e30) < 1e-37);
        assert!([exp, tanh, sigmoid, softplus].iter().all(|function| function(f32::NAN).is_nan()));
    }

    #[test]
    fn dot_adds_lane_by_lane() {
        // Elements 0 and 32 share a lane and cancel; added from left to right, the 1 would be lost.
        let mut left = [0.0; 33];
        (left[0], left[1], left[32]) = (1e10, 1.0, -1e10);
        assert_eq!(dot(&left, &[1.0; 33]), 1.0);
        assert_eq!(sum(&left), 1.0);
    }
}
