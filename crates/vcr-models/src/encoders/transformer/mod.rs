//! Frozen pre-norm transformers: [SigLIP](https://arxiv.org/abs/2303.15343)'s two towers,
//! [ViT](https://arxiv.org/abs/2010.11929) and [DINOv2](https://arxiv.org/abs/2304.07193), and
//! SmolVLM's image tower.

mod config;
mod patches;
mod pooling;
mod sentence_tokenizer;
mod text;
mod tiles;
mod tokens;
mod tower;
mod vision;

pub(super) use config::FAMILIES;
pub(crate) use pooling::box_coverage;
pub use sentence_tokenizer::SentenceTokenizer;
pub use text::{SentenceEncoder, check_sentence_folder};
pub use tokens::ImageTokenizer;
pub(crate) use tokens::TokenGrid;
pub use vision::VisionTransformer;
pub(super) use vision::check_vision_folder;
