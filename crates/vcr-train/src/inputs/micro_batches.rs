//! Splitting questions into forward passes that fit in memory.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use vcr_data::batch::{Examples, Extent, Padding};

use crate::Settings;

/// Evaluation has no batch size of its own.
const QUESTIONS_PER_INFERENCE: usize = 128;
/// The GPU kernels count a tensor's values in 32 bits, and a token can have thousands.
const MOST_FITTED_TOKENS: usize = 1 << 18;

/// Plans which questions share a forward pass.
pub struct MicroBatchPlanner {
    /// Those of the split that it serves, in order.
    pub questions: Vec<usize>,
    lengths: Vec<usize>,
    /// Each question's answers and rationales. Those in one pass have the same numbers.
    choices: Vec<[usize; 2]>,
    max_questions: usize,
    /// Whether each question needs a partner in its pass, whatever the limits.
    needs_pairs: bool,
    /// It falls when memory runs out, while the loader's threads hold the questions.
    limit: Mutex<Limit>,
    padding: Padding,
}

/// The most tokens in a pass.
#[derive(Clone, Copy)]
enum Limit {
    /// As `train.micro_tokens` counts them: every question as long as the longest.
    Padded(usize),
    /// As the layers hold them. The passes are then made about equally large.
    Packed(usize),
}

impl MicroBatchPlanner {
    /// Measures every question, and says how many the length limits cut.
    pub fn new(examples: &Examples, Settings { train: settings, align, .. }: &Settings) -> Self {
        let extents = examples.extents();
        let report = |is_cut: fn(&Extent) -> bool, what: &str, setting: &str| {
            let (cut, split) =
                (extents.iter().filter(|extent| is_cut(extent)).count(), examples.split().name());
            if cut > 0 {
                warning!(
                    "`{setting}` cuts the {what} of {cut} of {} questions in {split}",
                    extents.len()
                );
            }
        };
        report(|extent| extent.text_is_cut, "text", "text.max_pieces");
        report(|extent| extent.objects_are_cut, "objects", "objects.max_objects");

        let limit = |setting: usize| if setting == 0 { usize::MAX } else { setting };
        Self {
            questions: (0..extents.len()).collect(),
            needs_pairs: align.shuffle_partner,
            lengths: extents.iter().map(|extent| extent.length).collect(),
            choices: extents.iter().map(|extent| extent.choices).collect(),
            max_questions: limit(settings.micro_batch),
            limit: Mutex::new(Limit::Padded(limit(settings.micro_tokens))),
            padding: examples.padding(),
        }
    }

    /// The same for some of the questions.
    pub fn only(&self, mut questions: Vec<usize>) -> Self {
        questions.sort_unstable();
        let limit = Mutex::new(*self.limit.lock().unwrap_or_else(PoisonError::into_inner));
        Self {
            questions,
            limit,
            lengths: self.lengths.clone(),
            choices: self.choices.clone(),
            ..*self
        }
    }

    /// The micro-batches of one update, longest questions first, and enough for every replica.
    pub fn micro_batches(&self, questions: &[usize], replicas: usize) -> Vec<Vec<usize>> {
        self.group(questions.to_vec(), self.max_questions.min(questions.len().div_ceil(replicas)))
    }

    /// The largest micro-batch that an update of `batch` questions can have.
    pub fn worst_case(&self, batch: usize, replicas: usize) -> Vec<usize> {
        let groups = self.group_all(batch.div_ceil(replicas));
        let kinds = groups.chunk_by(|a, b| self.choices[a[0]] == self.choices[b[0]]);
        kinds
            .map(|kind| kind[0].clone())
            .max_by_key(|group| self.tokens(group))
            .expect("a split has questions")
    }

    /// Every question once, for evaluation.
    pub fn inference_batches(&self) -> Vec<Vec<usize>> {
        self.group_all(QUESTIONS_PER_INFERENCE)
    }

    /// The same for some of them.
    pub fn inference_batches_of(&self, questions: Vec<usize>) -> Vec<Vec<usize>> {
        self.group(questions, self.max_questions.min(QUESTIONS_PER_INFERENCE))
    }

    /// Every question once, in groups of at most `size` that are alike in length.
    pub fn by_length(&self, size: usize) -> Vec<Vec<usize>> {
        let mut questions = self.questions.clone();
        questions.sort_by_key(|&question| std::cmp::Reverse(self.lengths[question]));
        questions.chunks(size.min(self.max_questions)).map(Vec::from).collect()
    }

    /// Up to `count` questions for one pass, spread evenly from the short to the long.
    pub fn sample(&self, count: usize) -> Vec<usize> {
        let mut questions: Vec<_> = (self.questions.iter().copied())
            .filter(|&question| self.choices[question] == self.choices[self.questions[0]])
            .collect();
        questions.sort_by_key(|&question| self.lengths[question]);
        questions.chunks(questions.len().div_ceil(count)).map(|part| part[part.len() / 2]).collect()
    }

    /// The most tokens that the candidates of these questions can have.
    pub fn tokens(&self, questions: &[usize]) -> usize {
        questions
            .iter()
            .map(|&question| self.choices[question].iter().sum::<usize>() * self.lengths[question])
            .sum()
    }

    /// Allows a pass so many [`tokens`](Self::tokens), and returns the limit that holds.
    pub fn fit(&self, tokens: usize) -> usize {
        let tokens = tokens.clamp(1, MOST_FITTED_TOKENS);
        *self.limit.lock().unwrap_or_else(PoisonError::into_inner) = Limit::Packed(tokens);
        tokens
    }

    /// Halves the passes, after one of `failed` has run out of memory with `error`.
    pub fn shrink(&self, failed: &[Vec<usize>], error: anyhow::Error) -> Result<()> {
        let smallest = if self.needs_pairs { 3 } else { 1 };
        let divisible = failed.iter().filter(|group| group.len() > smallest);
        let Some(largest) = divisible.map(|group| self.tokens(group)).max() else {
            return Err(error.context("not even one question fits"));
        };
        let tokens = self.fit(largest / 2);
        warning!("the GPU ran out of memory; going on with micro-batches of up to {tokens} tokens");
        Ok(())
    }

    fn group_all(&self, most: usize) -> Vec<Vec<usize>> {
        self.group(self.questions.clone(), self.max_questions.min(most))
    }

    fn group(&self, mut questions: Vec<usize>, most: usize) -> Vec<Vec<usize>> {
        questions.sort_by_key(|&question| {
            (self.choices[question], std::cmp::Reverse(self.lengths[question]))
        });
        let kinds = questions.chunk_by(|&a, &b| self.choices[a] == self.choices[b]);
        kinds.flat_map(|kind| self.cut(kind, most)).collect()
    }

    fn cut(&self, questions: &[usize], most: usize) -> Vec<Vec<usize>> {
        let limit = *self.limit.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut groups, mut rest, mut left) = (Vec::new(), questions, self.tokens(questions));
        while let Some(&longest) = rest.first() {
            let size = match limit {
                Limit::Padded(tokens) => {
                    let fitting = tokens / self.tokens(&[longest]);
                    self.padding.round_down(fitting.clamp(1, most).min(rest.len()))
                }
                Limit::Packed(tokens) => {
                    let (even, mut size, mut sum) = (left.div_ceil(left.div_ceil(tokens)), 0, 0);
                    while size < rest.len().min(most) && sum < even {
                        sum += self.tokens(&rest[size..=size]);
                        size += usize::from(size == 0 || sum <= tokens);
                    }
                    size
                }
            };
            let size = if self.needs_pairs { without_singles(size, rest.len()) } else { size };
            let (group, later) = rest.split_at(size);
            groups.push(group.to_vec());
            (rest, left) = (later, left - self.tokens(group));
        }
        groups
    }
}

/// A group's size near `size`, such that neither it nor what is `left` after it is one question.
fn without_singles(size: usize, left: usize) -> usize {
    match size.max(2) {
        size if size + 1 == left && size > 2 => size - 1,
        size if size + 1 >= left => left,
        size => size,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planner(max_questions: usize, tokens: usize) -> MicroBatchPlanner {
        let (lengths, limit) =
            (vec![10, 50, 10, 200, 45, 10, 10], Mutex::new(Limit::Padded(tokens)));
        MicroBatchPlanner {
            questions: (0..7).collect(),
            needs_pairs: false,
            lengths,
            choices: vec![[4; 2]; 7],
            max_questions,
            limit,
            padding: Padding::Exact,
        }
    }

    #[test]
    fn groups_keep_to_the_token_budget_and_the_worst_case_has_the_longest_questions() {
        assert_eq!(
            planner(3, 800).micro_batches(&[0, 1, 2, 3, 4, 5, 6], 1),
            [vec![3], vec![1, 4], vec![0, 2, 5], vec![6]]
        );
        assert_eq!(planner(3, 800).micro_batches(&[0, 2, 5], 2), [vec![0, 2], vec![5]]);
        assert_eq!(planner(3, usize::MAX).worst_case(2, 1), [3, 1]);
    }

    #[test]
    fn a_shuffled_partner_is_there_under_any_limit() {
        let planner = MicroBatchPlanner { needs_pairs: true, ..planner(9, 1) };
        assert_eq!(
            planner.micro_batches(&planner.questions, 7),
            [vec![3, 1], vec![4, 0], vec![2, 5, 6]]
        );
    }

    #[test]
    fn only_questions_with_the_same_numbers_of_choices_share_a_group() {
        let choices = [2, 2, 16, 2, 16, 3, 2].map(|answers| [answers, 0]).to_vec();
        let planner = MicroBatchPlanner { choices, ..planner(9, usize::MAX) };
        assert_eq!(planner.inference_batches(), [vec![3, 1, 0, 6], vec![5], vec![4, 2]]);
        assert_eq!(planner.worst_case(9, 1), [4, 2]);
    }

    #[test]
    fn fitted_groups_are_even_and_shrink_down_to_single_questions() {
        let (planner, update) = (planner(usize::MAX, 1), [0, 1, 2, 4, 5, 6]);
        planner.fit(8 * 130);
        let mut groups = planner.micro_batches(&update, 1);
        assert_eq!(groups, [vec![1, 4], vec![0, 2, 5, 6]]);
        let mut counts = Vec::new();
        while planner.shrink(&groups, anyhow::anyhow!("full")).is_ok() {
            groups = planner.micro_batches(&update, 1);
            assert_eq!(groups.concat(), [1, 4, 0, 2, 5, 6]);
            counts.push(groups.len());
        }
        assert_eq!(counts, [3, 4, 6]);
    }
}
