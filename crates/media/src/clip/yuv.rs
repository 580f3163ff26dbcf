//! RGB to BT.709 Y′CbCr in limited range, with colour at half the resolution each way.

use crate::Picture;

/// The shares of red, green and blue in brightness.
const LUMA: [f32; 3] = [0.2126, 0.7152, 0.0722];

fn luma([red, green, blue]: [f32; 3]) -> f32 {
    LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue
}

/// Y′ `[height, width]`, then Cb and Cr `[height / 2, width / 2]`. Both edges are even.
pub fn planes(picture: &Picture) -> [Vec<u8>; 3] {
    let (pixels, width) = (picture.pixels.as_chunks::<3>().0, picture.width);
    let brightness = pixels.iter().map(|pixel| (16.5 + luma(pixel.map(f32::from)) * (219.0 / 255.0)) as u8).collect();
    let (mut blue, mut red) = (Vec::with_capacity(pixels.len() / 4), Vec::with_capacity(pixels.len() / 4));
    for rows in pixels.chunks(2 * width) {
        for column in (0..width).step_by(2) {
            // H.264 places a colour sample on an even column, between two rows.
            let taps = [column.saturating_sub(1), column, column, column + 1];
            let mean: [f32; 3] = std::array::from_fn(|channel| {
                let pair = |at: usize| u16::from(rows[at][channel]) + u16::from(rows[width + at][channel]);
                f32::from(taps.into_iter().map(pair).sum::<u16>()) / 8.0
            });
            let difference = |channel: usize| (mean[channel] - luma(mean)) * (112.0 / 255.0 / (1.0 - LUMA[channel]));
            blue.push((128.5 + difference(2)) as u8);
            red.push((128.5 + difference(0)) as u8);
        }
    }
    [brightness, blue, red]
}
