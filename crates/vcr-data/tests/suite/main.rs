//! The readers and writers of `vcr-data`, given files as users have them and as accidents leave
//! them.

mod atomic_files;
mod filling;
mod images;
mod leaderboard;
mod limits;
mod mutations;
mod mutator;
mod records;
mod skipping;
mod stores;
mod support;
