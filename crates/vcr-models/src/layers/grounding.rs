//! How the recurrent models read: a BiLSTM takes each word beside the object that it is tied to.

use burn::nn::{Dropout, Embedding, Linear};
use burn::prelude::*;
use vcr_data::batch::{Padding, TaskInput};

use super::{
    BiLstm, ObjectRows, Sentences, dropout, exact_product, is_active, linear, masked_softmax,
    narrow, partial_linear, select_rows,
};

/// Borrows the model's layers, so that their names in a checkpoint stay the model's own.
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
    links: Tensor<B, 2>,
}

impl<B: Backend> Grounded<B> {
    /// Each token's object, `[tokens, width]`.
    pub fn objects(&self) -> Tensor<B, 2> {
        select_rows(self.links.clone(), self.sentences.link_of_token.iter().copied())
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
        let mut links = select(objects.vectors.clone(), &sentences.links.objects);
        if self.only_tags {
            links = links
                * Tensor::<B, 1>::from_floats(&sentences.links.tags[..], &device).unsqueeze_dim(1);
        }
        let matched = self.matcher.map(|matcher| {
            let matched = matched_objects(linear(matcher, words.clone()), &sentences, objects);
            dropout_by_sentence(self.dropout, matched, &sentences.owners, input.padding)
        });
        let words = dropout_by_sentence(self.dropout, words, &sentences.owners, input.padding);
        let beside = dropout_by_sentence(
            self.dropout,
            links.clone(),
            &sentences.links.owners,
            input.padding,
        );

        // Most of a sentence's words share one object, so that half of the input is projected once
        // per link. Apart, frozen words also need no gradient.
        let (words, beside, matched) = (narrow(words), narrow(beside), matched.map(narrow));
        let word_width = words.dims()[1];
        let project = |layer: &Linear<B>| {
            let objects = word_width..layer.weight.dims()[0];
            let of_links = partial_linear(layer, beside.clone(), objects.clone(), true);
            let sum = partial_linear(layer, words.clone(), 0..word_width, false)
                + select(of_links, &sentences.link_of_token);
            match &matched {
                Some(matched) => sum + partial_linear(layer, matched.clone(), objects, false),
                None => sum,
            }
        };
        let states = self.lstm.forward(project, &sentences.lengths);
        Grounded { sentences, states, links }
    }
}

/// For each token, the mean of its question's objects, weighted by how they resemble its query.
fn matched_objects<B: Backend>(
    queries: Tensor<B, 2>,
    sentences: &Sentences,
    objects: &ObjectRows<B>,
) -> Tensor<B, 2> {
    let (queries, vectors) =
        (sentences.by_question(queries).states, objects.pad(objects.vectors.clone()));
    let weights = masked_softmax(
        exact_product(queries, vectors.clone().transpose()),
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
