//! What a split shares with the one that a model is trained on.

use std::collections::HashSet;

use rayon::prelude::*;

use crate::files::Fingerprint;
use crate::{Problem, Record, Split};

/// Public datasets have some questions twice, under other names. More than one in so many is a leak.
const ONE_IN: usize = 20;

/// The questions of a split that are also in the training split.
pub struct Overlap {
    /// The lines of those with the same text and choices, about the same picture.
    pub lines: Vec<usize>,
    /// Present if a score would mislead: one has even the same file, or they are many.
    pub problem: Option<Problem>,
}

impl Split {
    /// Unless it `reads_images`, pictures are told apart by their names alone.
    pub fn overlap(&self, train: &Self, reads_images: bool) -> Overlap {
        let texts =
            |split: &Self| -> Vec<_> { split.records.par_iter().map(text_digests).collect() };
        let (own, theirs) = (texts(self), texts(train));
        let set = |texts: &[[u64; 2]]| HashSet::<_>::from_iter(texts.iter().map(|own| own[0]));
        let shared = &set(&own) & &set(&theirs);
        // A file's name with the choices in any order, and only its content with them in order.
        let keys = |split: &Self, texts: &[[u64; 2]]| -> Vec<_> {
            let records =
                split.records.par_iter().zip(texts).filter(|(_, text)| shared.contains(&text[0]));
            let keys = records.map(|(record, &[any_order, in_order])| {
                let picture = split.picture(record, reads_images);
                (record.line, (any_order, picture, record.img_fn.clone()), (in_order, picture))
            });
            keys.collect()
        };
        let (by_name, by_content): (HashSet<_>, HashSet<_>) =
            keys(train, &theirs).into_iter().map(|(_, name, content)| (name, content)).unzip();
        let mut repeated = keys(self, &own);
        repeated
            .retain(|(_, name, content)| by_name.contains(name) || by_content.contains(content));

        let (questions, all) = (repeated.len(), self.records.len());
        let is_leak =
            questions * ONE_IN > all || repeated.iter().any(|(_, name, _)| by_name.contains(name));
        let message = format!(
            "this question is also in {}, as are {questions} of all {all}, so a score would count what was trained on; take them out of one of the two",
            train.path.display()
        );
        let problem = is_leak.then(|| Problem::new(&self.path, message).on_line(repeated[0].0));
        let problem = self.in_source(Vec::from_iter(problem)).pop();
        Overlap { lines: repeated.iter().map(|own| own.0).collect(), problem }
    }

    /// How many of its image files `train` has too, under any name.
    pub fn shared_images(&self, train: &Self, reads_images: bool) -> usize {
        let files = |split: &Self| -> Vec<_> {
            let mut names = HashSet::new();
            let firsts =
                split.first_records.iter().map(|&first| (first, &split.records[first].img_fn));
            let size = |name| {
                if reads_images {
                    split.image_file(name).metadata().map_or(0, |file| file.len())
                } else {
                    0
                }
            };
            firsts
                .filter(|own| names.insert(own.1))
                .map(|(first, name)| (first, size(name)))
                .collect()
        };
        let (own, theirs) = (files(self), files(train));
        let sizes =
            |files: &[(usize, u64)]| HashSet::<_>::from_iter(files.iter().map(|file| file.1));
        let shared = &sizes(&own) & &sizes(&theirs);
        let pictures = |split: &Self, files: Vec<(usize, u64)>| -> Vec<_> {
            let files = files.into_par_iter().filter(|file| shared.contains(&file.1));
            files.map(|(first, _)| split.picture(&split.records[first], reads_images)).collect()
        };
        let known = HashSet::<_>::from_iter(pictures(train, theirs));
        pictures(self, own).iter().filter(|picture| known.contains(picture)).count()
    }

    fn picture(&self, record: &Record, reads_images: bool) -> u64 {
        let mut digest = Fingerprint::default();
        if !reads_images || digest.add_file(&self.image_file(&record.img_fn)).is_err() {
            digest.add(&record.img_fn);
        }
        digest.number()
    }
}

/// Of the question with its answers in any order, and with them in their own.
fn text_digests(record: &Record) -> [u64; 2] {
    let mut texts = Vec::from_iter(
        [&record.question].into_iter().chain(&record.answer_choices).map(ToString::to_string),
    );
    let in_order = Fingerprint::default().add(texts.join("\0")).number();
    texts[1..].sort_unstable();
    [Fingerprint::default().add(texts.join("\0")).number(), in_order]
}
