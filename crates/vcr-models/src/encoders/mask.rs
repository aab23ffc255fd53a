//! An object's outline, as a mask on the cells of its box.

use vcr_data::Outline;

pub const SIDE: usize = 14;

/// Whether each cell's corner, row by row, lies in or on one of the polygons.
pub fn mask(outline: &Outline, [x1, y1, x2, y2]: [f32; 4]) -> [[bool; SIDE]; SIDE] {
    let to_cell = |at: f32, low: f32, high: f32| {
        f64::from(((at - low) * (SIDE as f32 / (high - low + 1.0))).clamp(0.0, (SIDE - 1) as f32))
    };
    let polygons: Vec<Vec<_>> = (outline.iter())
        .map(|polygon| {
            polygon.iter().map(|&[x, y]| [to_cell(x, x1, x2), to_cell(y, y1, y2)]).collect()
        })
        .collect();
    std::array::from_fn(|row| {
        std::array::from_fn(|column| {
            polygons.iter().any(|polygon| covers(polygon, [column as f64, row as f64]))
        })
    })
}

fn covers(polygon: &[[f64; 2]], [x, y]: [f64; 2]) -> bool {
    let mut is_inside = false;
    for (from, to) in polygon.iter().zip(polygon.iter().cycle().skip(1)) {
        let [[ax, ay], [bx, by]] = [from, to].map(|corner| [corner[0] - x, corner[1] - y]);
        let side = ax * by - ay * bx;
        if side == 0.0 && ax * bx + ay * by <= 0.0 {
            return true;
        }
        is_inside ^= (ay > 0.0) != (by > 0.0) && (side > 0.0) == (by > ay);
    }
    is_inside
}
