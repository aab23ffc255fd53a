//! The GPU kernels. Each unit takes one item and loops over its list, so neighbours read the same
//! address together, and nothing needs a barrier or an atomic. Discounts are `1 / ln(1 + r)`.

// The `cube` macro writes undocumented items, and cannot expand `if` as an expression everywhere.
#![allow(missing_docs, clippy::too_many_arguments, clippy::collapsible_if)]

use std::f32::consts::LN_2;

use cubecl::prelude::*;

const LOWEST: f32 = -3.0e38;

/// Where this unit's list begins.
#[cube]
fn first_item(items: usize) -> usize {
    ABSOLUTE_POS / items * items
}

#[cube]
fn list_sum(values: &Array<f32>, items: usize) -> f32 {
    let first = first_item(items);
    let mut sum = 0.0f32;
    for j in first..first + items {
        sum += values[j];
    }
    sum
}

/// Whether item `a` comes before item `b` by falling key, and then by position.
#[cube]
fn comes_before(key_a: f32, a: usize, key_b: f32, b: usize) -> bool {
    key_a > key_b || (key_a == key_b && a < b)
}

#[cube]
fn place(mask: &Array<f32>, keys: &Array<f32>, items: usize) -> f32 {
    let first = first_item(items);
    let own = keys[ABSOLUTE_POS];
    let mut place = 1.0f32;
    for j in first..first + items {
        place += select(comes_before(keys[j], j, own, ABSOLUTE_POS), mask[j], 0.0f32);
    }
    place
}

#[cube]
fn discount(place: f32, top: f32) -> f32 {
    select(place > top, 0.0f32, 1.0 / f32::ln(1.0 + place))
}

#[cube]
fn sigmoid(x: f32) -> f32 {
    let tail = f32::exp(-f32::abs(x));
    select(x > 0.0, 1.0f32, tail) / (1.0 + tail)
}

/// This item's gain divided by the ideal DCG.
#[cube]
fn share(gains: &Array<f32>, ideal: &Array<f32>, items: usize) -> f32 {
    let total = list_sum(ideal, items);
    gains[ABSOLUTE_POS] / select(total == 0.0, 1.0f32, total)
}

#[cube(launch)]
pub fn ranks(
    mask: &Array<f32>,
    scores: &Array<f32>,
    out: &mut Array<f32>,
    items: usize,
    alpha: f32,
) {
    if ABSOLUTE_POS >= mask.len() {
        terminate!();
    }
    let first = first_item(items);
    let own = scores[ABSOLUTE_POS];
    // The item's pair with itself adds the other half.
    let mut rank = 0.5f32;
    for j in first..first + items {
        rank += select(mask[j] != 0.0, sigmoid(alpha * (scores[j] - own)), 0.0f32);
    }
    out[ABSOLUTE_POS] = select(mask[ABSOLUTE_POS] != 0.0, rank, 1.0f32);
}

#[cube(launch)]
pub fn ranks_backward(
    mask: &Array<f32>,
    scores: &Array<f32>,
    upstream: &Array<f32>,
    gradient: &mut Array<f32>,
    items: usize,
    alpha: f32,
) {
    if ABSOLUTE_POS >= mask.len() {
        terminate!();
    }
    let first = first_item(items);
    let own = scores[ABSOLUTE_POS];
    let own_pull = upstream[ABSOLUTE_POS];
    let mut sum = 0.0f32;
    for j in first..first + items {
        let tail = f32::exp(-alpha * f32::abs(scores[j] - own));
        let slope = tail / ((1.0 + tail) * (1.0 + tail));
        sum += select(mask[j] != 0.0, slope * (upstream[j] - own_pull), 0.0f32);
    }
    gradient[ABSOLUTE_POS] = select(mask[ABSOLUTE_POS] != 0.0, alpha * sum, 0.0f32);
}

#[cube(launch)]
pub fn places(mask: &Array<f32>, keys: &Array<f32>, out: &mut Array<f32>, items: usize) {
    if ABSOLUTE_POS >= mask.len() {
        terminate!();
    }
    out[ABSOLUTE_POS] = select(mask[ABSOLUTE_POS] != 0.0, place(mask, keys, items), 0.0f32);
}

#[cube(launch)]
pub fn gains(
    mask: &Array<f32>,
    labels: &Array<f32>,
    out: &mut Array<f32>,
    ideal: &mut Array<f32>,
    items: usize,
    top: f32,
    #[comptime] is_pow2: bool,
) {
    if ABSOLUTE_POS >= mask.len() {
        terminate!();
    }
    let first = first_item(items);
    let own = labels[ABSOLUTE_POS];
    let mut best = own;
    let mut place = 1.0f32;
    for j in first..first + items {
        let label = select(mask[j] != 0.0, labels[j], LOWEST);
        best = f32::max(best, label);
        place += select(comes_before(label, j, own, ABSOLUTE_POS), 1.0f32, 0.0f32);
    }
    let mut gain = f32::exp(own - best);
    if is_pow2 {
        gain = select(own <= 0.0, 0.0f32, f32::exp((own - best) * LN_2) - f32::exp(-best * LN_2));
    }
    gain = select(mask[ABSOLUTE_POS] != 0.0, gain, 0.0f32);
    out[ABSOLUTE_POS] = gain;
    ideal[ABSOLUTE_POS] = gain * discount(place, top);
}

/// Each item's term of the smoothed NDCG loss, and that term's gradient by its rank.
#[cube(launch)]
pub fn ndcg_terms(
    mask: &Array<f32>,
    ranks: &Array<f32>,
    places: &Array<f32>,
    gains: &Array<f32>,
    ideal: &Array<f32>,
    terms: &mut Array<f32>,
    upstream: &mut Array<f32>,
    items: usize,
    alpha: f32,
    top: f32,
    #[comptime] has_edge: bool,
) {
    if ABSOLUTE_POS >= mask.len() {
        terminate!();
    }
    let rank = ranks[ABSOLUTE_POS];
    let discount = 1.0 / f32::ln(1.0 + rank);
    let mut term = share(gains, ideal, items) * discount;
    let mut decay = discount / (1.0 + rank);
    if has_edge {
        let first = first_item(items);
        let mut edge = 0.0f32;
        let mut count = 0.0f32;
        for j in first..first + items {
            edge += select(places[j] == top || places[j] == top + 1.0, ranks[j] / 2.0, 0.0f32);
            count += mask[j];
        }
        if count > top {
            term *= sigmoid(alpha * (edge - rank));
            decay += alpha * sigmoid(alpha * (rank - edge));
        }
    }
    terms[ABSOLUTE_POS] = -term;
    upstream[ABSOLUTE_POS] = term * decay;
}

/// `ln Σ exp(s_j − s_i)` over the items j that do not come before i.
#[cube(launch)]
pub fn list_mle_terms(
    mask: &Array<f32>,
    scores: &Array<f32>,
    labels: &Array<f32>,
    terms: &mut Array<f32>,
    items: usize,
) {
    if ABSOLUTE_POS >= mask.len() {
        terminate!();
    }
    let first = first_item(items);
    let own = scores[ABSOLUTE_POS];
    let label = labels[ABSOLUTE_POS];
    let mut best = own;
    let mut sum = 1.0f32;
    for j in first..first + items {
        if mask[j] != 0.0 && comes_before(label, ABSOLUTE_POS, labels[j], j) {
            // The sum is kept relative to the best score so far.
            let tail = f32::exp(-f32::abs(scores[j] - best));
            sum = select(scores[j] > best, sum * tail + 1.0, sum + tail);
            best = f32::max(best, scores[j]);
        }
    }
    terms[ABSOLUTE_POS] = select(mask[ABSOLUTE_POS] != 0.0, best - own + f32::ln(sum), 0.0f32);
}

#[cube(launch)]
pub fn list_mle_gradient(
    mask: &Array<f32>,
    scores: &Array<f32>,
    labels: &Array<f32>,
    terms: &Array<f32>,
    gradient: &mut Array<f32>,
    items: usize,
) {
    if ABSOLUTE_POS >= mask.len() {
        terminate!();
    }
    let first = first_item(items);
    let own = scores[ABSOLUTE_POS];
    let label = labels[ABSOLUTE_POS];
    let mut sum = 0.0f32;
    for j in first..first + items {
        if mask[j] != 0.0 && !comes_before(label, ABSOLUTE_POS, labels[j], j) {
            sum += f32::exp(own - scores[j] - terms[j]);
        }
    }
    gradient[ABSOLUTE_POS] = select(mask[ABSOLUTE_POS] != 0.0, sum - 1.0, 0.0f32);
}

/// The two numbers per item from which LambdaRank's weights follow.
#[cube(launch)]
pub fn swap_effects(
    mask: &Array<f32>,
    scores: &Array<f32>,
    gains: &Array<f32>,
    ideal: &Array<f32>,
    shares: &mut Array<f32>,
    discounts: &mut Array<f32>,
    items: usize,
    top: f32,
) {
    if ABSOLUTE_POS >= mask.len() {
        terminate!();
    }
    shares[ABSOLUTE_POS] = share(gains, ideal, items);
    discounts[ABSOLUTE_POS] = discount(place(mask, scores, items), top);
}

/// Each item's gradient, and the loss and the number of the pairs in which it has the higher label.
#[cube(launch)]
pub fn pairwise(
    mask: &Array<f32>,
    scores: &Array<f32>,
    labels: &Array<f32>,
    shares: &Array<f32>,
    discounts: &Array<f32>,
    terms: &mut Array<f32>,
    pairs: &mut Array<f32>,
    gradient: &mut Array<f32>,
    items: usize,
    #[comptime] is_hinge: bool,
    #[comptime] is_weighted: bool,
) {
    if ABSOLUTE_POS >= mask.len() {
        terminate!();
    }
    let first = first_item(items);
    let own = scores[ABSOLUTE_POS];
    let label = labels[ABSOLUTE_POS];
    let is_real = mask[ABSOLUTE_POS] != 0.0;
    let mut total = 0.0f32;
    let mut count = 0.0f32;
    let mut slope = 0.0f32;
    for j in first..first + items {
        if is_real && mask[j] != 0.0 && labels[j] != label {
            let wins = label > labels[j];
            let lead = select(wins, own - scores[j], scores[j] - own);
            let mut loss = select(lead >= 1.0, 0.0f32, 1.0 - lead);
            let mut push = select(lead >= 1.0, 0.0f32, 1.0f32);
            if !is_hinge {
                loss = f32::max(-lead, 0.0) + f32::log1p(f32::exp(-f32::abs(lead)));
                push = sigmoid(-lead);
            }
            if is_weighted {
                let swap =
                    (shares[ABSOLUTE_POS] - shares[j]) * (discounts[ABSOLUTE_POS] - discounts[j]);
                loss *= f32::abs(swap);
                push *= f32::abs(swap);
            }
            total += select(wins, loss, 0.0f32);
            count += select(wins, 1.0f32, 0.0f32);
            slope += select(wins, -push, push);
        }
    }
    terms[ABSOLUTE_POS] = total;
    pairs[ABSOLUTE_POS] = count;
    gradient[ABSOLUTE_POS] = slope;
}

/// The first unit of each list adds up its terms, and what it counts for, up to `most`.
#[cube(launch)]
pub fn totals(
    mask: &Array<f32>,
    terms: &Array<f32>,
    counted: &Array<f32>,
    values: &mut Array<f32>,
    counts: &mut Array<f32>,
    items: usize,
    most: f32,
) {
    if ABSOLUTE_POS < mask.len() && ABSOLUTE_POS == first_item(items) {
        values[ABSOLUTE_POS / items] = list_sum(terms, items);
        counts[ABSOLUTE_POS / items] = f32::min(list_sum(counted, items), most);
    }
}
