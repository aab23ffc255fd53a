//! Linear layers with their tails, and dropout.

use fused_ops::math::normal;
use fused_ops::{Backward, Matrix, Outputs};

use super::norm::layer_norm;
use super::product::View;
use super::rows::total;
use crate::kernels::dense::DenseInputs;
use crate::kernels::{Dense, Dropout, Gelu, LayerNorm, Mask, Tail, unpack};

pub fn dense(dense: Dense, inputs: Vec<Matrix>) -> Outputs<Matrix> {
    let DenseInputs { rows, weights, biases, tail } = dense.split(inputs);
    let width = weights[0].columns();
    let mut output = if let [weight] = &weights[..] {
        View::of(&rows).times(View::of(weight))
    } else {
        let mut output = Matrix::zeros(rows.rows(), dense.parts * width);
        for (part, weight) in weights.iter().enumerate() {
            View::of(&rows).add_product_at(View::of(weight), &mut output, part * width);
        }
        output
    };
    if dense.has_bias {
        add_row(&mut output, &Vec::from_iter(biases.iter().flat_map(Matrix::values).copied()));
    }
    let (output, through_tail) = match dense.tail {
        Tail::None => (output, Box::new(|gradient, _: &_| vec![Some(gradient)]) as Backward<_>),
        Tail::Gelu => activate(Gelu::Exact, output),
        Tail::Norm { mask, epsilon } => add_and_norm(output, unpack(tail), mask, epsilon),
    };

    Outputs::new(output, move |gradient, needed| {
        let mut of_tail = through_tail(gradient, &[]);
        let gradient = of_tail.remove(0).expect("a tail passes its gradient on");
        let of_part = |part: usize| View::of(&gradient).columns(part * width, width);
        let of_rows = needed[0].then(|| {
            let mut sums = of_part(0).times(View::of(&weights[0]).transposed());
            for (part, weight) in weights.iter().enumerate().skip(1) {
                of_part(part).add_product(View::of(weight).transposed(), sums.values_mut());
            }
            sums
        });
        let of_weights = (0..dense.parts).map(|part| {
            needed[1 + part].then(|| View::of(&rows).transposed().times(of_part(part)))
        });
        let of_biases = (0..biases.len()).map(|part| {
            let rows = gradient.values().chunks(gradient.columns());
            Some(total(rows.map(|row| &row[part * width..][..width])))
        });
        [of_rows].into_iter().chain(of_weights).chain(of_biases).chain(of_tail).collect()
    })
}

pub fn add_row(sums: &mut Matrix, bias: &[f32]) {
    sums.map_chunks(
        #[inline(always)]
        |_, chunk| {
            for row in chunk.chunks_mut(bias.len()) {
                row.iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias);
            }
        },
    );
}

pub fn gelu(form: Gelu, mut inputs: Vec<Matrix>) -> Outputs<Matrix> {
    let (output, backward) = activate(form, inputs.remove(0));
    Outputs { tensors: vec![output], backward: Some(backward) }
}

fn activate(form: Gelu, input: Matrix) -> (Matrix, Backward<Matrix>) {
    let mut output = Matrix::zeros(input.rows(), input.columns());
    output.map_chunks(
        #[inline(always)]
        |offset, chunk| {
            let pairs = chunk.iter_mut().zip(&input.values()[offset..]);
            if form == Gelu::Tanh {
                for (output, &x) in pairs {
                    *output = x * Gelu::by_tanh(x).0;
                }
            } else {
                for (output, &x) in pairs {
                    *output = x * normal(x).0;
                }
            }
        },
    );
    let backward = move |mut gradient: Matrix, _: &[bool]| {
        gradient.map_chunks(
            #[inline(always)]
            |offset, chunk| {
                for (gradient, &x) in chunk.iter_mut().zip(&input.values()[offset..]) {
                    let (below, density) =
                        if form == Gelu::Tanh { Gelu::by_tanh(x) } else { normal(x) };
                    *gradient *= x.mul_add(density, below);
                }
            },
        );
        vec![Some(gradient)]
    };
    (output, Box::new(backward))
}

fn add_and_norm(
    mut update: Matrix,
    [residual, gain, shift]: [Matrix; 3],
    mask: Option<Mask>,
    epsilon: f64,
) -> (Matrix, Backward<Matrix>) {
    update.map_chunks(
        #[inline(always)]
        |offset, chunk| {
            if let Some(mask) = mask {
                mask.apply(offset, chunk);
            }
            chunk.iter_mut().zip(&residual.values()[offset..]).for_each(|(sum, x)| *sum += x);
        },
    );
    let mut normed = layer_norm(LayerNorm { epsilon }, vec![update, gain, shift]);
    let through_norm = normed.backward.expect("layer norm has a gradient");
    let backward = move |gradient, _: &[bool]| {
        let mut gradients = through_norm(gradient, &[]);
        let of_update = gradients[0].clone().map(|of_sum| match mask {
            Some(mask) => masked(of_sum, mask),
            None => of_sum,
        });
        gradients.insert(0, of_update);
        gradients
    };
    (normed.tensors.remove(0), Box::new(backward))
}

pub fn dropout(Dropout(mask): Dropout, mut inputs: Vec<Matrix>) -> Outputs<Matrix> {
    Outputs::new(masked(inputs.remove(0), mask), move |gradient, _| {
        vec![Some(masked(gradient, mask))]
    })
}

fn masked(mut values: Matrix, mask: Mask) -> Matrix {
    values.map_chunks(
        #[inline(always)]
        |offset, chunk| mask.apply(offset, chunk),
    );
    values
}
