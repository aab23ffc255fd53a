//! The language models against `transformers` and PEFT.

mod qwen;
mod smolvlm;
mod support;
