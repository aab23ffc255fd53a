//! Frozen pre-norm transformers: [SigLIP](https://arxiv.org/abs/2303.15343)'s two towers,
//! [ViT](https://arxiv.org/abs/2010.11929) and [DINOv2](https://arxiv.org/abs/2304.07193).

mod config;
mod patches;
mod pooling;
mod sentence_tokenizer;
mod text;
mod tower;
mod vision;

pub(super) use config::FAMILIES;
pub(crate) use pooling::box_coverage;
pub use sentence_tokenizer::SentenceTokenizer;
pub use text::{SentenceEncoder, check_sentence_folder};
pub(crate) use tower::tokens_per_pass;
pub use vision::VisionTransformer;
pub(super) use vision::check_vision_folder;
