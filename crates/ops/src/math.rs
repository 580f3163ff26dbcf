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
