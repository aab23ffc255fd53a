//! How the recurrent models read: a BiLSTM takes each word beside the object that it is tied to.

use burn::nn::{Dropout, Embedding, Linear};
use burn::prelude::*;
use vcr_data::batch::{Padding, TaskInput};

use super::{
    BiLstm, ObjectRows, Sentences, dropout, exact_product, is_active, linear, masked_softmax,
    narrow, partial_linear, select_rows,
};

/// A model's layers for that. It lends them, so that their names in a checkpoint are its own.
pub struct Grounding<'a, B: Backend> {
    /// Absent if the batches have frozen word features.
    pub word_embeddings: Option<&'a Embedding<B>>,
    pub dropout: &'a Dropout,
    pub lstm: &'a BiLstm<B>,
    /// Gives ordinary words no object, in place of the whole image.
    pub only_tags: bool,
    /// From a word's vector to one that resembles the objects that it names.
    pub matcher: Option<&'a Linear<B>>,
}

pub struct Grounded<B: Backend> {
    pub sentences: Sentences,
    /// `[tokens, width]`
    pub states: Tensor<B, 2>,
    ties: Tensor<B, 2>,
}

impl<B: Backend> Grounded<B> {
    /// Each token's object, `[tokens, width]`.
    pub fn objects(&self) -> Tensor<B, 2> {
        select_rows(self.ties.clone(), self.sentences.tie_of_token.iter().copied())
    }
}

impl<B: Backend> Grounding<'_, B> {
    pub fn read(&self, input: &TaskInput<B>, objects: &ObjectRows<B>) -> Grounded<B> {
        let (sentences, device) =
            (Sentences::new(input, self.word_embeddings.is_some()), input.device());
        let select = |table, rows: &[usize]| select_rows(table, rows.iter().copied());
        let words = match (self.word_embeddings, &input.word_features) {
            (Some(table), _) => select(table.weight.val(), &sentences.ids),
            (None, Some(features)) => features.clone(),
            (None, None) => {
                panic!("this model was built for frozen word features, and the batch has none")
            }
        };
        let mut ties = select(objects.vectors.clone(), &sentences.ties.objects);
        if self.only_tags {
            ties = ties
                * Tensor::<B, 1>::from_floats(&sentences.ties.tags[..], &device).unsqueeze_dim(1);
        }
        let matched = self.matcher.map(|matcher| {
            let matched = matched_objects(linear(matcher, words.clone()), &sentences, objects);
            dropout_by_sentence(self.dropout, matched, &sentences.owners, input.padding)
        });
        let words = dropout_by_sentence(self.dropout, words, &sentences.owners, input.padding);
        let beside =
            dropout_by_sentence(self.dropout, ties.clone(), &sentences.ties.owners, input.padding);

        // Most of a sentence's words share one object, so that half of the input is projected once
        // per tie. Apart, frozen words also need no gradient.
        let (words, beside, matched) = (narrow(words), narrow(beside), matched.map(narrow));
        let word_width = words.dims()[1];
        let project = |layer: &Linear<B>| {
            let objects = word_width..layer.weight.dims()[0];
            let of_ties = partial_linear(layer, beside.clone(), objects.clone(), true);
            let sum = partial_linear(layer, words.clone(), 0..word_width, false)
                + select(of_ties, &sentences.tie_of_token);
            match &matched {
                Some(matched) => sum + partial_linear(layer, matched.clone(), objects, false),
                None => sum,
            }
        };
        let states = self.lstm.forward(project, &sentences.lengths);
        Grounded { sentences, states, ties }
    }
}

/// For each token, the mean of its question's objects, weighted by how they resemble its probe.
fn matched_objects<B: Backend>(
    probes: Tensor<B, 2>,
    sentences: &Sentences,
    objects: &ObjectRows<B>,
) -> Tensor<B, 2> {
    let (probes, vectors) =
        (sentences.by_question(probes).states, objects.pad(objects.vectors.clone()));
    let weights = masked_softmax(
        exact_product(probes, vectors.clone().transpose()),
        objects.mask.clone().unsqueeze_dim(1),
    );
    sentences.pack(exact_product(weights, vectors))
}

/// Dropout with one mask for all the rows that have the same owner.
pub fn dropout_by_sentence<B: Backend>(
    layer: &Dropout,
    rows: Tensor<B, 2>,
    owners: &[usize],
    padding: Padding,
) -> Tensor<B, 2> {
    let device = rows.device();
    if !is_active::<B>(layer, &device) {
        return rows;
    }
    let sentences = owners.iter().max().map_or(0, |last| last + 1);
    let masks = dropout(layer, Tensor::ones([padding.round(sentences), rows.dims()[1]], &device));
    rows * select_rows(masks, owners.iter().copied())
}
