//! How the recurrent models read: a BiLSTM takes each word beside the object that it is tied to.

use burn::nn::{Dropout, Embedding, Linear};
use burn::prelude::*;
use vcr_data::batch::{Padding, TaskInput};

use super::{
    BiLstm, ObjectRows, Sentences, affine, dropout, indices, is_active, linear, masked_softmax,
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
    tie_of_token: Tensor<B, 1, Int>,
}

impl<B: Backend> Grounded<B> {
    /// Each token's object, `[tokens, width]`.
    pub fn objects(&self) -> Tensor<B, 2> {
        self.ties.clone().select(0, self.tie_of_token.clone())
    }
}

impl<B: Backend> Grounding<'_, B> {
    pub fn read(&self, input: &TaskInput<B>, objects: &ObjectRows<B>) -> Grounded<B> {
        let (sentences, device) =
            (Sentences::new(input, self.word_embeddings.is_some()), input.device());
        let rows = |rows: &[usize]| indices(rows.iter().copied(), &device);
        let words = match (self.word_embeddings, &input.word_features) {
            (Some(table), _) => table.weight.val().select(0, rows(&sentences.ids)),
            (None, Some(features)) => features.clone(),
            (None, None) => {
                panic!("this model was built for frozen word features, and the batch has none")
            }
        };
        let mut ties = objects.vectors.clone().select(0, rows(&sentences.ties.objects));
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
        let (tie_of_token, word_width) = (rows(&sentences.tie_of_token), words.dims()[1]);
        let project = |layer: &Linear<B>| {
            let (weight, bias) = (layer.weight.val(), layer.bias.as_ref().map(|bias| bias.val()));
            let [of_word, of_object] = [0..word_width, word_width..weight.dims()[0]]
                .map(|rows| weight.clone().slice_dim(0, rows));
            let of_ties = affine(beside.clone(), of_object.clone(), bias);
            let sum =
                affine(words.clone(), of_word, None) + of_ties.select(0, tie_of_token.clone());
            matched
                .iter()
                .fold(sum, |sum, matched| sum + affine(matched.clone(), of_object.clone(), None))
        };
        let states = self.lstm.forward(project, &sentences.lengths, input.padding);
        Grounded { sentences, states, ties, tie_of_token }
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
        probes.matmul(vectors.clone().transpose()),
        objects.mask.clone().unsqueeze_dim(1),
    );
    sentences.pack(weights.matmul(vectors))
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
    rows * masks.select(0, indices(owners.iter().copied(), &device))
}
