//! Splitting questions into forward passes that fit in memory.

use vcr_data::CHOICES;
use vcr_data::batch::{Examples, Extent, Padding};

use crate::settings::TrainSettings;

/// Evaluation has no batch size of its own.
const QUESTIONS_PER_INFERENCE: usize = 128;

pub struct Grouping {
    lengths: Vec<usize>,
    max_questions: usize,
    max_tokens: usize,
    padding: Padding,
}

impl Grouping {
    /// Measures every question, and says how many the length limits cut.
    pub fn new(examples: &Examples, settings: &TrainSettings) -> Self {
        let extents = examples.extents();
        let report = |is_cut: fn(&Extent) -> bool, what: &str, setting: &str| {
            let (cut, split) =
                (extents.iter().filter(|extent| is_cut(extent)).count(), examples.split().name());
            if cut > 0 {
                eprintln!(
                    "warning: `{setting}` cuts the {what} of {cut} of {} questions in {split}",
                    extents.len()
                );
            }
        };
        report(|extent| extent.text_is_cut, "text", "text.max_pieces");
        report(|extent| extent.objects_are_cut, "objects", "objects.max_objects");

        let limit = |setting: usize| if setting == 0 { usize::MAX } else { setting };
        Self {
            lengths: extents.iter().map(|extent| extent.length).collect(),
            max_questions: limit(settings.micro_batch),
            max_tokens: limit(settings.micro_tokens),
            padding: examples.padding(),
        }
    }

    /// The micro-batches of one update, longest questions first, and enough for every replica.
    pub fn micro_batches(&self, questions: &[usize], replicas: usize) -> Vec<Vec<usize>> {
        self.group(questions.to_vec(), self.max_questions.min(questions.len().div_ceil(replicas)))
    }

    /// The largest micro-batch that an update of `batch` questions can have.
    pub fn worst_case(&self, batch: usize) -> Vec<usize> {
        self.group_all(batch).swap_remove(0)
    }

    /// Every question once, for evaluation.
    pub fn inference_batches(&self) -> Vec<Vec<usize>> {
        self.group_all(QUESTIONS_PER_INFERENCE)
    }

    fn group_all(&self, most: usize) -> Vec<Vec<usize>> {
        self.group((0..self.lengths.len()).collect(), self.max_questions.min(most))
    }

    fn group(&self, mut questions: Vec<usize>, most: usize) -> Vec<Vec<usize>> {
        questions.sort_by_key(|&question| std::cmp::Reverse(self.lengths[question]));
        let (mut groups, mut rest) = (Vec::new(), &questions[..]);
        while let Some(&longest) = rest.first() {
            let fitting = self.max_tokens / (2 * CHOICES * self.lengths[longest]);
            let size = self.padding.round_down(fitting.clamp(1, most).min(rest.len()));
            let (group, later) = rest.split_at(size);
            groups.push(group.to_vec());
            rest = later;
        }
        groups
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_keep_to_the_token_budget_and_the_worst_case_has_the_longest_questions() {
        let grouping = Grouping {
            lengths: vec![10, 50, 10, 200, 45, 10, 10],
            max_questions: 3,
            max_tokens: 800,
            padding: Padding::Exact,
        };
        assert_eq!(
            grouping.micro_batches(&[0, 1, 2, 3, 4, 5, 6], 1),
            [vec![3], vec![1, 4], vec![0, 2, 5], vec![6]]
        );
        assert_eq!(grouping.micro_batches(&[0, 2, 5], 2), [vec![0, 2], vec![5]]);
        assert_eq!(Grouping { max_tokens: usize::MAX, ..grouping }.worst_case(2), [3, 1]);
    }
}
