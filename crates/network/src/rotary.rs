//! Rotary angles. The host computes them, so that all devices use the same ones.

/// `base^(−j/count)` for `j < count`.
pub fn frequencies(base: f64, count: usize) -> Vec<f32> {
    (0..count).map(|index| base.powf(-(index as f64) / count as f64) as f32).collect()
}

/// Adds a row to a table of the kind that the operations take: the cosines of `angles`, then their sines.
pub fn push_row(table: &mut Vec<f32>, angles: impl Iterator<Item = f32> + Clone) {
    table.extend(angles.clone().map(|angle| f64::from(angle).cos() as f32));
    table.extend(angles.map(|angle| f64::from(angle).sin() as f32));
}

/// The table `[T, 2 · axes · frequencies]` for rows whose angles are each coordinate in turn times all frequencies.
pub fn by_axis<const AXES: usize>(positions: impl IntoIterator<Item = [f32; AXES]>, frequencies: &[f32]) -> Vec<f32> {
    let mut table = Vec::new();
    for position in positions {
        push_row(
            &mut table,
            position.iter().flat_map(|coordinate| frequencies.iter().map(move |rate| coordinate * rate)),
        );
    }
    table
}
