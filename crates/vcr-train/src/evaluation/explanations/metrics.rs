//! [BLEU-4](https://aclanthology.org/P02-1040), [ROUGE-L](https://aclanthology.org/W04-1013) and
//! [CIDEr-D](https://arxiv.org/abs/1411.5726), with the constants of
//! [COCO's evaluation](https://arxiv.org/abs/1504.00325).

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rayon::prelude::*;

/// The longest n-grams.
const ORDERS: usize = 4;
/// How much more ROUGE-L weighs recall than precision.
const BETA: f64 = 1.2;
/// The width, in words, of CIDEr-D's penalty on a difference in length.
const SIGMA: f64 = 6.0;

/// The words of what a model has written, and of what people have.
pub struct Text {
    pub written: Vec<String>,
    pub references: Vec<Vec<String>>,
}

/// What one text adds to the scores.
pub struct Measured {
    /// For each order, its n-grams that a reference has, and all of them.
    matches: [[usize; 2]; ORDERS],
    /// Its own, and that of the reference that is nearest in length.
    lengths: [usize; 2],
    rouge_l: f64,
    cider: f64,
}

type Counts<'a> = BTreeMap<&'a [String], usize>;

fn ngrams(words: &[String], order: usize) -> Counts<'_> {
    let mut counts = Counts::new();
    words.windows(order).for_each(|ngram| *counts.entry(ngram).or_default() += 1);
    counts
}

pub fn measure(texts: &[Text]) -> Vec<Measured> {
    // CIDEr weighs an n-gram by how few questions have it in their references.
    let mut frequencies = HashMap::<_, f64>::new();
    for text in texts {
        let own = text
            .references
            .iter()
            .flat_map(|words| (1..=ORDERS).flat_map(|order| words.windows(order)));
        BTreeSet::from_iter(own)
            .into_iter()
            .for_each(|ngram| *frequencies.entry(ngram).or_default() += 1.0);
    }
    let rarity =
        |ngram: &[String]| (texts.len() as f64 / frequencies.get(ngram).unwrap_or(&1.0)).ln();
    let one = |text: &Text| {
        let length = text.written.len();
        let nearest =
            text.references.iter().map(Vec::len).min_by_key(|&own| (own.abs_diff(length), own));
        Measured {
            matches: std::array::from_fn(|order| clipped_matches(text, order + 1)),
            lengths: [length, nearest.unwrap_or(0)],
            rouge_l: rouge_l(text),
            cider: cider(text, &rarity),
        }
    };
    texts.par_iter().map(one).collect()
}

/// BLEU-4, ROUGE-L and CIDEr of some texts.
pub fn scores<'a>(texts: impl Iterator<Item = &'a Measured> + Clone) -> [f64; 3] {
    let sum = |of: &dyn Fn(&Measured) -> f64| texts.clone().map(of).sum::<f64>();
    let precision = |order: usize| {
        sum(&|text| text.matches[order][0] as f64)
            / sum(&|text| text.matches[order][1] as f64).max(1.0)
    };
    let [written, references] = [0, 1].map(|side| sum(&|text| text.lengths[side] as f64));
    let brevity = (1.0 - references / written.max(1.0)).min(0.0).exp();
    let bleu = brevity * (0..ORDERS).map(precision).product::<f64>().powf(1.0 / ORDERS as f64);
    let count = sum(&|_| 1.0);
    [bleu, sum(&|text| text.rouge_l) / count, sum(&|text| text.cider) / count]
}

/// An n-gram counts at most as often as one reference has it.
fn clipped_matches(text: &Text, order: usize) -> [usize; 2] {
    let references = Vec::from_iter(text.references.iter().map(|words| ngrams(words, order)));
    let (mut matched, mut all) = (0, 0);
    for (ngram, count) in ngrams(&text.written, order) {
        let most = references.iter().filter_map(|counts| counts.get(ngram)).max();
        matched += count.min(*most.unwrap_or(&0));
        all += count;
    }
    [matched, all]
}

/// The F-score of the best precision and the best recall, which two references may give.
fn rouge_l(Text { written, references }: &Text) -> f64 {
    let (mut precision, mut recall) = (0.0_f64, 0.0_f64);
    for reference in references {
        let common = longest_common_subsequence(written, reference) as f64;
        precision = precision.max(common / written.len().max(1) as f64);
        recall = recall.max(common / reference.len().max(1) as f64);
    }
    if precision == 0.0 {
        return 0.0;
    }
    (1.0 + BETA * BETA) * precision * recall / (recall + BETA * BETA * precision)
}

fn longest_common_subsequence(left: &[String], right: &[String]) -> usize {
    let mut lengths = vec![0; right.len() + 1];
    for word in left {
        let before = lengths.clone();
        for (at, other) in right.iter().enumerate() {
            lengths[at + 1] =
                if word == other { before[at] + 1 } else { before[at + 1].max(lengths[at]) };
        }
    }
    lengths[right.len()]
}

/// Ten times the mean, over orders and references, of a clipped cosine between weighted n-grams.
fn cider(Text { written, references }: &Text, rarity: &dyn Fn(&[String]) -> f64) -> f64 {
    let norm = |counts: &Counts| {
        counts
            .iter()
            .map(|(ngram, &count)| (count as f64 * rarity(ngram)).powi(2))
            .sum::<f64>()
            .sqrt()
    };
    let mut total = 0.0;
    for reference in references {
        let gap = written.len().abs_diff(reference.len()) as f64;
        let penalty = (-gap * gap / (2.0 * SIGMA * SIGMA)).exp();
        for order in 1..=ORDERS {
            let (ours, theirs) = (ngrams(written, order), ngrams(reference, order));
            let shared = ours.iter().filter_map(|(ngram, &count)| {
                let other = *theirs.get(ngram)?;
                Some((count.min(other) * other) as f64 * rarity(ngram).powi(2))
            });
            total += penalty * shared.sum::<f64>()
                / (norm(&ours) * norm(&theirs)).max(f64::MIN_POSITIVE);
        }
    }
    10.0 * total / (ORDERS * references.len()) as f64
}
