//! Questions about a scene.

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, RngExt};

use super::scene::{ATTRIBUTES, SHAPE, Scene, VALUES};
use crate::{CHOICES, Sentence, Token};

/// The share of questions that point at their object with a tag.
const TAGGED: f64 = 0.6;

pub struct Question {
    pub evidence: usize,
    pub question: Sentence,
    pub answers: Choices,
    pub rationales: Choices,
}

pub struct Choices {
    pub sentences: Vec<Sentence>,
    pub label: usize,
}

pub fn ask(scene: &Scene, rng: &mut impl Rng) -> Question {
    let is_tagged = rng.random_bool(TAGGED);
    let (evidence, cue) = if is_tagged {
        (rng.random_range(0..scene.objects.len()), rng.random_range(0..ATTRIBUTES.len()))
    } else {
        *scene.unique_attributes().choose(rng).expect("every scene has one")
    };
    let mut others = [(cue + 1) % ATTRIBUTES.len(), (cue + 2) % ATTRIBUTES.len()];
    others.shuffle(rng);
    let [answered, explained] = others;

    let mut question = words(&["What", ATTRIBUTES[answered], "is"]);
    let cue_word = scene.objects[evidence].attribute_names()[cue];
    let reference = match (is_tagged, cue) {
        (true, _) => Sentence::from_iter([Token::Tag(&[evidence as u32])]),
        (false, SHAPE) => words(&["the", cue_word]),
        (false, _) => words(&["the", cue_word, "one"]),
    };
    reference.tokens().chain([Token::Word("?")]).for_each(|token| question.push(token));

    Question {
        evidence,
        question,
        answers: choices(scene, evidence, answered, &["It", "is"], rng),
        rationales: choices(scene, evidence, explained, &["It", "is", "also"], rng),
    }
}

/// The evidence's value of an attribute, among three that other objects have.
fn choices(
    scene: &Scene,
    evidence: usize,
    attribute: usize,
    opening: &[&str],
    rng: &mut impl Rng,
) -> Choices {
    let correct = scene.objects[evidence].values[attribute];
    let mut values = scene.values_present(attribute);
    values.retain(|&value| value != correct);
    values.shuffle(rng);
    values.truncate(CHOICES - 1);
    let label = rng.random_range(0..CHOICES);
    values.insert(label, correct);

    let article: &[&str] = if attribute == SHAPE { &["a"] } else { &[] };
    let state =
        |value: usize| words(&[opening, article, &[VALUES[attribute][value], "."]].concat());
    Choices { sentences: values.into_iter().map(state).collect(), label }
}

fn words(words: &[&str]) -> Sentence {
    words.iter().copied().map(Token::Word).collect()
}
