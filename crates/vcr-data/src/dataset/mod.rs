//! A dataset folder: its splits, their records, and the images with their boxes.

pub mod boxes;
pub mod detections;
pub mod images;
pub mod metadata;
pub mod outlines;
mod plain_text;
pub mod record;
pub mod sentence;
pub mod split;
