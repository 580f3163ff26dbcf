//! The vision towers' learnt positions, which are a table that is stretched over each picture.

/// Appends the value of a `table` `[rows, columns, width]` at a `[row, column]` that may lie between its entries, or
/// beyond its edges.
pub fn push_between(table: &[f32], edges: [usize; 2], width: usize, place: [f64; 2], values: &mut Vec<f32>) {
    let [rows, columns] = [0, 1].map(|axis| {
        let last = edges[axis] - 1;
        let exact = place[axis].clamp(0.0, last as f64);
        let (before, beyond) = (exact as usize, exact.fract() as f32);
        [(before, 1.0 - beyond), (last.min(before + 1), beyond)]
    });
    let start = values.len();
    values.resize(start + width, 0.0);
    for (row, row_weight) in rows {
        for (column, column_weight) in columns {
            let entry = &table[(row * edges[1] + column) * width..][..width];
            for (value, entry) in values[start..].iter_mut().zip(entry) {
                *value += row_weight * column_weight * entry;
            }
        }
    }
}
