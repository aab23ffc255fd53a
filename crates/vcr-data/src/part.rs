//! Sharing a list of work between processes.

use std::str::FromStr;

/// Every n-th item of a list, written `i/n`. Since `n/n` is `0/n`, parts may be counted from 0
/// or from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    index: usize,
    count: usize,
}

impl Part {
    /// All of the list.
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// This part's items.
    pub fn of<T>(self, items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
        items.into_iter().skip(self.index).step_by(self.count)
    }
}

impl FromStr for Part {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text.split_once('/').map(|(i, n)| (i.parse::<usize>(), n.parse::<usize>()));
        match numbers {
            Some((Ok(index), Ok(count))) if count > 0 && index <= count => {
                Ok(Self { index: index % count, count })
            }
            _ => Err("expected i/n with i from 0 to n - 1 or from 1 to n, such as 2/8"),
        }
    }
}
