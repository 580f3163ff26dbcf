//! Cases of the autoencoders' operations on pictures and sounds.

use super::Rounding::{Elementwise, Sums};
use super::Size::{Real, Small};
use super::{Case, Rounding};
use crate::Format;
use crate::operations::{Axis, Convolution, GroupNorm, Projection, Snake, Unfold};

fn sound(length: usize, taps: usize, stride: usize, dilation: usize, padding: [usize; 2]) -> [Axis; 3] {
    [Axis::pointwise(1), Axis::pointwise(1), Axis { length, taps, stride, dilation, padding, reflect: false }]
}

/// The video encoder's kernel: zeros before the first frame, and reflection in space.
fn clip([frames, height, width]: [usize; 3], [time_stride, stride]: [usize; 2]) -> [Axis; 3] {
    let space = |length| Axis { length, taps: 3, stride, dilation: 1, padding: [2 - stride, 1], reflect: true };
    [
        Axis { length: frames, taps: 3, stride: time_stride, dilation: 1, padding: [2, 0], reflect: false },
        space(height),
        space(width),
    ]
}

pub(super) fn add(cases: &mut Vec<Case>) {
    let kernels = [
        ("of a picture", clip([1, 2, 3], [1, 1]), [3, 32], Small),
        ("of a clip", clip([5, 6, 7], [1, 1]), [8, 20], Small),
        ("halving a clip", clip([5, 8, 6], [2, 2]), [16, 16], Small),
        ("of a long clip", clip([9, 16, 18], [2, 2]), [16, 4], Small),
        ("dilated", sound(90, 7, 1, 9, [27, 27]), [5, 5], Small),
        ("strided", sound(300, 10, 5, 1, [3, 3]), [4, 8], Small),
        ("of many taps and channels", sound(12, 35, 2, 1, [17, 17]), [130, 3], Small),
        ("of one sample", sound(1, 11, 1, 1, [5, 5]), [8, 1], Small),
        ("of the video encoder", clip([3, 32, 32], [1, 1]), [128, 128], Real),
        ("of the audio decoder", sound(1035, 11, 1, 5, [25, 25]), [512, 512], Real),
    ];
    for (label, axes, [channels, outputs], size) in kernels {
        let count = |of: fn(&Axis) -> usize| axes.iter().map(of).product::<usize>();
        let (inputs, positions, columns) =
            (count(|axis| axis.length), count(Axis::outputs), channels * count(|axis| axis.taps));
        cases.push(Case::new(format!("unfold {label}"), size, Elementwise, move |stage| {
            let (input, first) = (stage.input(inputs, channels, 1.0)?, positions / 3);
            Ok(Unfold { input, axes, first, output: stage.output(positions - first, columns)? })
        }));
        for format in [Format::F32, Format::Bf16] {
            cases.push(Case::new(
                format!("convolution {format:?} {label}"),
                size,
                Rounding::of_product(format),
                move |stage| {
                    let bias = (outputs > 1).then(|| stage.input(1, outputs, 1.0)).transpose()?;
                    Ok(Convolution {
                        input: stage.input(inputs, channels, 1.0)?,
                        axes,
                        kernel: Projection { weights: stage.weights(format, 1, outputs, columns)?, bias },
                        scratch: stage.scratch(positions.div_ceil(3) + 1, columns)?,
                        output: stage.output(positions, outputs)?,
                    })
                },
            ));
        }
    }

    let block = GroupNorm::BLOCK;
    let shapes = [
        (1, 1, 6, 2, Small),
        (2, 9 * block + 5, 12, 3, Small),
        (3, block, 32, 32, Small),
        (2, block + 9, 20, 4, Small),
        (2, 65_536, 128, 32, Real),
    ];
    for (frames, pixels, channels, groups, size) in shapes {
        cases.push(Case::new(
            format!("group_norm [{frames}, {pixels}, {channels}] in {groups}"),
            size,
            Sums,
            move |stage| {
                Ok(GroupNorm {
                    input: stage.input(frames * pixels, channels, 0.01)?,
                    frames,
                    groups,
                    weight: stage.input(1, channels, 2.0)?,
                    bias: stage.input(1, channels, 1.0)?,
                    epsilon: 1e-6,
                    output: stage.output(frames * pixels, channels)?,
                })
            },
        ));
    }

    for (samples, channels, size) in
        [(1, 3, Small), (4, 1, Small), (301, 37, Small), (1000, 40, Small), (165_600, 8, Real)]
    {
        for (filtered, rounding) in [(false, Elementwise), (true, Sums)] {
            cases.push(Case::new(
                format!("snake filtered={filtered} [{samples}, {channels}]"),
                size,
                rounding,
                move |stage| {
                    let mut filter = || stage.input(1, Snake::TAPS, 0.4);
                    let filters = if filtered { Some([filter()?, filter()?]) } else { None };
                    Ok(Snake {
                        input: stage.input(samples, channels, 4.0)?,
                        frequencies: stage.input(1, channels, 3.0)?,
                        amplitudes: stage.input(1, channels, 1.5)?,
                        filters,
                        output: stage.output(samples, channels)?,
                    })
                },
            ));
        }
    }
}
