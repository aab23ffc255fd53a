//! Finding objects with [DETR](https://arxiv.org/abs/2005.12872).

mod layers;
mod size;

use std::collections::HashMap;
use std::path::Path;

use burn::module::Param;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::{relu, sigmoid, softmax};
use image::RgbImage;
use serde::Deserialize;
use serde_json::json;

use super::preprocessor::Preprocessor;
use super::resnet::{ResNet, Strides, TRANSFORMERS_NAMES};
use super::{read_json, require_values, to_host};
use crate::layers::{LayerNorm, exact_linear, linear};
use crate::weights::Weights;
use crate::{Error, Result};
use layers::{Layer, final_norm, positions};
use size::InputSize;

const NAMES: [(&str, &str); 6] = [
    (r"^model\.backbone\.(conv_encoder\.)?model\.", ""),
    (r"_attn_layer_norm\.", "_attn.norm."),
    (r"\.final_layer_norm\.", ".norm."),
    (r"^model\.decoder\.layernorm\.", "model.decoder.norm."),
    (r"\.norm\.weight$", ".norm.gamma"),
    (r"\.norm\.bias$", ".norm.beta"),
];

/// An object that a [`Detector`] has found.
#[derive(Clone, Debug, PartialEq)]
pub struct Detection {
    /// Its class.
    pub name: String,
    /// That class's probability.
    pub score: f32,
    /// `[x1, y1, x2, y2]` in pixels, clipped to the image.
    pub corners: [f32; 4],
}

#[derive(Debug, Deserialize)]
struct Config {
    d_model: usize,
    encoder_layers: usize,
    encoder_ffn_dim: usize,
    encoder_attention_heads: usize,
    decoder_layers: usize,
    decoder_ffn_dim: usize,
    decoder_attention_heads: usize,
    num_queries: usize,
    id2label: HashMap<usize, String>,
}

impl Config {
    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let json = read_json(&path)?;
        let supported = [
            ("model_type", json!("detr")),
            ("activation_function", json!("relu")),
            ("position_embedding_type", json!("sine")),
            ("dilation", json!(false)),
            ("num_channels", json!(3)),
        ];
        require_values(&path, &json, &supported)?;
        let config: Self =
            serde_json::from_value(json).map_err(|error| Error::file(&path, error))?;
        let divisors = [4, config.encoder_attention_heads, config.decoder_attention_heads];
        if config.d_model == 0
            || !divisors.iter().all(|&divisor| config.d_model.is_multiple_of(divisor))
        {
            return Err(Error::file(&path, "`d_model` must be a multiple of 4 and of the heads"));
        }
        Ok(config)
    }
}

/// Refuses a folder whose `config.json` describes anything but a DETR. It needs no weights, so it
/// can be called before they are downloaded.
pub fn check_detector_folder(folder: &Path) -> Result<()> {
    Config::read(folder).map(drop)
}

/// DETR on a ResNet, such as `facebook/detr-resnet-50`.
#[derive(Debug)]
pub struct Detector<B: Backend> {
    config: Config,
    preprocessor: Preprocessor,
    size: InputSize,
    resnet: ResNet<B>,
    projection: Linear<B>,
    encoder: Vec<Layer<B>>,
    queries: Tensor<B, 2>,
    decoder: Vec<Layer<B>>,
    norm: LayerNorm<B>,
    classes: Linear<B>,
    boxes: [Linear<B>; 3],
}

impl<B: Backend> Detector<B> {
    /// Loads `config.json`, `preprocessor_config.json` and `model.safetensors`.
    pub fn load(folder: &Path, device: &B::Device) -> Result<Self> {
        let (config, preprocessor) = (Config::read(folder)?, Preprocessor::read(folder)?);
        let (weights, width) =
            (Weights::read(folder, &[&NAMES[..], &TRANSFORMERS_NAMES].concat())?, config.d_model);
        let resnet = ResNet::load(&weights, Strides::Plain, device)?;
        let filters = weights.of_shape::<B, 4>(
            "model.input_projection.weight",
            [width, resnet.width(), 1, 1],
            device,
        )?;
        let projection = Linear {
            weight: Param::from_data(filters.flatten::<2>(1, 3).transpose().into_data(), device),
            bias: Some(Param::from_tensor(weights.of_shape(
                "model.input_projection.bias",
                [width],
                device,
            )?)),
        };
        let stack = |name: &str, layers: usize, inner, heads| {
            let layer = |index| {
                let layer = Layer::new([width, inner, heads], name == "decoder", device);
                Ok(weights.load(&format!("model.{name}.layers.{index}."), layer)?.no_grad())
            };
            (0..layers).map(layer).collect::<Result<Vec<_>>>()
        };
        let dense = |outputs| LinearConfig::new(width, outputs).init(device);
        Ok(Self {
            encoder: stack(
                "encoder",
                config.encoder_layers,
                config.encoder_ffn_dim,
                config.encoder_attention_heads,
            )?,
            decoder: stack(
                "decoder",
                config.decoder_layers,
                config.decoder_ffn_dim,
                config.decoder_attention_heads,
            )?,
            queries: weights.of_shape(
                "model.query_position_embeddings.weight",
                [config.num_queries, width],
                device,
            )?,
            norm: weights.load("model.decoder.norm.", final_norm(width, device))?.no_grad(),
            // The last class is "no object".
            classes: weights
                .load("class_labels_classifier.", dense(config.id2label.len() + 1))?
                .no_grad(),
            boxes: weights.load("bbox_predictor.layers.", [width, width, 4].map(dense))?.no_grad(),
            projection: projection.no_grad(),
            size: InputSize::read(&preprocessor)?,
            config,
            preprocessor,
            resnet,
        })
    }

    /// For each image, the objects whose score is above `threshold`, the surest first.
    pub fn detect(&self, images: &[RgbImage], threshold: f32) -> Vec<Vec<Detection>> {
        let prepare = |image| (image, self.preprocessor.apply(image, self.size.of(image)));
        self.resnet.for_each(images, prepare, |(image, pixels)| {
            let [probabilities, boxes] = self.forward(pixels, self.size.of(image));
            let sides = [image.width(), image.height()].map(|side| side as f32);
            let queries = probabilities.chunks(self.config.id2label.len() + 1).zip(boxes.chunks(4));
            let mut found = Vec::new();
            for (probabilities, centre_and_size) in queries {
                let classes = probabilities[..probabilities.len() - 1].iter().enumerate();
                let best =
                    classes.max_by(|a, b| a.1.total_cmp(b.1)).filter(|best| *best.1 > threshold);
                let Some((class, &score)) = best else { continue };
                let corners = std::array::from_fn(|k| {
                    let half = centre_and_size[2 + k % 2] * if k < 2 { -0.5 } else { 0.5 };
                    (centre_and_size[k % 2] + half).clamp(0.0, 1.0) * sides[k % 2]
                });
                let name = self.config.id2label.get(&class).cloned().unwrap_or("object".into());
                found.push(Detection { name, score, corners });
            }
            found.sort_by(|a, b| b.score.total_cmp(&a.score));
            found
        })
    }

    /// Each query's probabilities, and its box's centre and size as shares of the image.
    fn forward(&self, pixels: Vec<f32>, size: [usize; 2]) -> [Vec<f32>; 2] {
        let map = self.resnet.head(self.resnet.trunk(pixels, size).unsqueeze());
        let ([_, rows, columns, _], device) = (map.dims(), map.device());
        let mut image = [
            linear(&self.projection, map.flatten(0, 2)),
            positions([rows, columns], self.config.d_model, &device),
        ];
        for layer in &self.encoder {
            image = layer.forward(image.clone(), &image);
        }
        let mut objects = [self.queries.zeros_like(), self.queries.clone()];
        for layer in &self.decoder {
            objects = layer.forward(objects, &image);
        }
        let (states, [first, second, third]) = (self.norm.forward(objects[0].clone()), &self.boxes);
        let hidden = relu(linear(second, relu(linear(first, states.clone()))));
        [softmax(linear(&self.classes, states), 1), sigmoid(exact_linear(third, hidden))]
            .map(to_host)
    }
}
