//! Differences in words.

use crate::statistics::{Basis, Difference};

/// The terms of the tables, each after the key of the score that brings it, and with its meaning.
pub const GLOSSARY: [(&str, &str, &str); 15] = [
    ("q_a", "Q→A", "How often the model picks the right answer to the question."),
    (
        "qa_r",
        "QA→R",
        "How often it picks the right rationale, given the question and its right answer.",
    ),
    ("q_ar", "Q→AR", "How often both picks are right."),
    ("q_a", "±", "The standard deviation over seeds. Scores are percentages, as means over seeds."),
    (
        "q_a",
        "Δ",
        "The difference from the baseline in points, with its 95 % interval. The baseline is the first row, unless the study names another. ↑ and ↓ mark an interval that excludes 0. † marks one from a single seed, which allows for the choice of images and leaves out the spread between seeds.",
    ),
    (
        "agreement",
        "agreement",
        "How much the correct answer and the correct rationale attend to the same objects: the product of their attention maps, in percent.",
    ),
    (
        "agreement_wrong",
        "with wrong choices",
        "The control for agreement: the same between a correct choice and the other task's wrong ones. If it is as high, the maps agree whichever choice they belong to.",
    ),
    (
        "agreement_other",
        "with another question",
        "The same between the answer to one question and the rationale of another about that image. If it is as high, the maps agree whatever is asked.",
    ),
    (
        "evidence",
        "evidence, wrong object",
        "Where the data names the object in question: how often the correct answer attends to it most, and how often both tasks attend most to the same other place.",
    ),
    (
        "faithfulness",
        "faithfulness",
        "How many more points the picked answer's probability falls when its most attended object is hidden than when a random one is. In Q→A, it is the same for the accuracy.",
    ),
    (
        "consistency",
        "consistency",
        "Whether the answer and the rationale depend on the same objects: the rank correlation, times 100, between what hiding each object costs the one and the other. Unlike agreement, no loss optimises it.",
    ),
    (
        "follows",
        "follows",
        "How often the model picks another rationale when it is given another answer.",
    ),
    (
        "q_a",
        "chance, majority",
        "The scores of guessing, and of always picking the place or the text that is most often right among these questions.",
    ),
    (
        "cider",
        "BLEU-4, ROUGE-L, CIDEr",
        "How near the explanations that the model writes come to people's, by the words and phrases that they share, times 100. Only questions whose answer is right count.",
    ),
    ("q_a", "stalled", "The runs that end more than 20 points below the best run of their table."),
];

pub fn points(share: f64) -> String {
    let rounded = (1000.0 * share).round() / 10.0 + 0.0;
    format!("{rounded:+.1}").replace('-', "−")
}

pub fn ends(difference: &Difference) -> String {
    difference
        .interval
        .map_or("–".into(), |[low, high]| format!("{} to {}", points(low), points(high)))
}

pub fn p_value(p: f64) -> String {
    if p < 0.001 { "< 0.001".into() } else { format!("{p:.3}") }
}

/// Says which of a baseline and a variant is better, by how much, how surely, and on what.
pub fn verdict(
    [baseline, variant]: [&str; 2],
    seeds: [usize; 2],
    score: &str,
    difference: &Difference,
    scope: &str,
) -> String {
    let size = format!("{:.1} points of {score}", 100.0 * difference.mean.abs());
    let side = if difference.mean < 0.0 { "below" } else { "above" };
    let finding = match (difference.is_clear(), difference.mean < 0.0) {
        (true, false) => format!("{variant} is better than {baseline}, by {size}"),
        (true, true) => format!("{variant} is worse than {baseline}, by {size}"),
        _ => format!("Neither is clearly better: {variant} is {size} {side} {baseline}"),
    };
    let Some(p) = difference.p else {
        return format!("{finding}, on {scope}. That is too little for an interval.");
    };
    let basis = match difference.basis {
        Basis::Images => {
            "One seed leaves out the spread between seeds, which can be larger.".into()
        }
        Basis::PairedSeeds => format!("This allows for the spread between {} seeds.", seeds[0]),
        Basis::UnpairedSeeds => format!(
            "This allows for the spread between {} and {} seeds, which are not paired.",
            seeds[0], seeds[1]
        ),
    };
    let p = format!("{}{}", if p < 0.001 { "" } else { "= " }, p_value(p));
    format!("{finding} (95 % interval {}, p {p}), on {scope}. {basis}", ends(difference))
}
