//! A picture as one view at its own proportions, with the same pixels as Qwen's processor gives.

use image::RgbImage;

use crate::decoder::Position;
use crate::encoders::Preprocessor;
use crate::tower::View;
use crate::vlm::chat::{Part, Token};
use crate::vlm::family::{Grid, Layout, coverage_of};

/// Its grid is of tokens.
pub struct OwnProportions {
    pub preprocessor: Preprocessor,
    /// Pixels per side of a token.
    pub side: usize,
    /// The least pixels, and the most.
    pub areas: [usize; 2],
}

impl Layout for OwnProportions {
    fn grid(&self, picture: &RgbImage) -> Grid {
        let (size @ [height, width], side) =
            ([picture.height(), picture.width()].map(f64::from), self.side as f64);
        let [least, most] = self.areas.map(|area| area as f64);
        let mut grid = size.map(|length| (length / side).round_ties_even());
        let area = grid[0] * grid[1] * side * side;
        if area > most {
            grid = size.map(|length| (length / (height * width / most).sqrt() / side).floor());
        } else if area < least {
            grid = size.map(|length| (length * (least / (height * width)).sqrt() / side).ceil());
        }
        // Rounding up can take a thin strip past the limit, and then it is squeezed.
        let [rows, columns] = grid.map(|count| (count as usize).clamp(1, self.most_tokens()));
        if rows > columns {
            [rows.min(self.most_tokens() / columns), columns]
        } else {
            [rows, columns.min(self.most_tokens() / rows)]
        }
    }

    fn cut(&self, picture: &RgbImage) -> Vec<RgbImage> {
        vec![self.preprocessor.resize(picture, self.grid(picture).map(|count| count * self.side))]
    }

    fn views(&self, grid: Grid) -> Vec<View> {
        vec![grid]
    }

    fn most_tokens(&self) -> usize {
        self.areas[1] / self.side.pow(2)
    }

    fn coverage(&self, grid: Grid, corners: [f32; 4]) -> Vec<f32> {
        coverage_of(corners, grid)
    }

    fn in_prompt(&self, grid: Grid, _: &dyn Fn(&str) -> Part) -> Vec<Part> {
        (0..self.tokens(grid)).map(|at| Part::Token(Token::Image(at))).collect()
    }

    /// The picture is one moment, and the text goes on after its longer side.
    fn positions(&self, [rows, columns]: Grid, prompt: &[Token]) -> Vec<Position> {
        let mut next = 0;
        let position = |token: &Token| {
            let (now, Token::Image(at)) = (next, *token) else {
                next += 1;
                return [next - 1; 3];
            };
            if at + 1 == rows * columns {
                next += rows.max(columns);
            }
            [now, now + at / columns, now + at % columns]
        };
        prompt.iter().map(position).collect()
    }
}
