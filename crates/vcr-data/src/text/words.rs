//! Writing tags out as words, each still tied to its box.

use crate::{Record, Sentence, Token};

/// Names that suit anyone. A person's object index picks one, so it is the same in a question
/// and in all its choices, whatever their order.
const NAMES: [&str; 31] = [
    "Casey", "Riley", "Jessie", "Jackie", "Avery", "Jaime", "Peyton", "Kerry", "Jody", "Kendall",
    "Skyler", "Frankie", "Pat", "Quinn", "Alex", "Sam", "Taylor", "Jordan", "Morgan", "Robin",
    "Drew", "Cameron", "Dana", "Leslie", "Lee", "Terry", "Blair", "Charlie", "Sidney", "Shannon",
    "Tracy",
];

/// What a model is asked to choose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// Q→A: an answer, given the question.
    Answer,
    /// QA→R: a rationale, given the question and the answer with this index.
    Rationale(usize),
}

/// A word of running text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Word<'a> {
    /// The word itself or, for a tag, a person's name or an object's class.
    pub text: &'a str,
    /// Its place in the object list: 0, the whole image, unless it comes from a tag.
    pub region: usize,
    /// Whether it comes from a tag on a person.
    pub is_person: bool,
    /// For a word from a tag: its object, and how many others that tag names before it.
    pub(crate) tag: Option<(usize, usize)>,
    /// The white space that was typed before it and, at a sentence's end, after it.
    pub(crate) spaces: Option<[&'a str; 2]>,
}

impl Word<'_> {
    /// Typed words as they were typed, and VCR's with a space between each two.
    pub(crate) fn join(words: &[Self]) -> String {
        let mut text = String::new();
        for (place, word) in words.iter().enumerate() {
            let [before, after] = word.spaces.unwrap_or([if place == 0 { "" } else { " " }, ""]);
            text.extend([before, word.text, after]);
        }
        text
    }
}

/// The text of one candidate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Phrasing<'a> {
    /// The question.
    pub question: Vec<Word<'a>>,
    /// The answer that a rationale has to support; empty for Q→A.
    pub given_answer: Vec<Word<'a>>,
    /// The choice to be scored.
    pub response: Vec<Word<'a>>,
}

impl Record {
    /// The sentences to choose from.
    pub fn choices(&self, task: Task) -> &[Sentence] {
        match task {
            Task::Answer => &self.answer_choices,
            Task::Rationale(_) => &self.rationale_choices,
        }
    }

    /// The text of each candidate of a task.
    pub fn phrasings(&self, task: Task) -> Vec<Phrasing<'_>> {
        self.choices(task).iter().map(|choice| self.phrasing(task, choice)).collect()
    }

    pub(crate) fn phrasing<'a>(&'a self, task: Task, response: &'a Sentence) -> Phrasing<'a> {
        let given_answer = match task {
            Task::Answer => Vec::new(),
            Task::Rationale(answer) => self.words(&self.answer_choices[answer]),
        };
        Phrasing {
            question: self.words(&self.question),
            given_answer,
            response: self.words(response),
        }
    }

    /// What a model has written, with the name of each person that the record tags as that tag again.
    /// So is an object's class with its number, such as "person 2". Its own brackets stay text.
    pub fn with_tags(&self, written: &str) -> Sentence {
        let words = Vec::from_iter(self.sentences().flat_map(|sentence| self.words(sentence)));
        let named = |name: &str| {
            let mut uses = words.iter().filter(|word| word.text == name);
            let first = uses.next().filter(|word| word.is_person)?;
            // A name that was also typed may mean someone else.
            uses.all(|word| word.region == first.region).then(|| format!("[{}]", first.region - 1))
        };
        let (has_objects, mut text) =
            (!self.objects.is_empty() && !self.is_on_grid(), String::new());
        for (place, part) in Sentence::typed(written, has_objects).parts().iter().enumerate() {
            if place % 2 == 1 {
                text.push('\\');
            }
            for piece in part.split_inclusive(|c: char| !c.is_alphanumeric()) {
                let (word, end) =
                    piece.split_at(piece.trim_end_matches(|c: char| !c.is_alphanumeric()).len());
                let class = word.parse().ok().and_then(|number: usize| self.objects.get(number));
                match class.filter(|_| has_objects).and_then(|class| start_of_last(&text, class)) {
                    Some(start) => text.replace_range(start.., &format!("[{word}]{end}")),
                    None => text.extend([named(word).as_deref().unwrap_or(word), end]),
                }
            }
        }
        Sentence::typed(&text, has_objects)
    }

    /// A sentence as a language model reads it, with names and classes for its tags.
    pub fn in_words(&self, sentence: &Sentence) -> String {
        crate::text::spans::join(&crate::text::spans::spans(&self.words(sentence)))
    }

    /// The same for typed text. What would be a tag on no object stays as it is.
    pub fn text_in_words(&self, text: &str) -> String {
        let sentence = Sentence::typed(text, !self.is_on_grid());
        if sentence.tagged().any(|object| object as usize >= self.objects.len()) {
            return text.into();
        }
        self.in_words(&sentence)
    }

    /// A tag gives one word per object, with no "and" between them.
    pub(crate) fn words<'a>(&'a self, sentence: &'a Sentence) -> Vec<Word<'a>> {
        let mut words = Vec::with_capacity(sentence.tokens().len());
        for (number, token) in sentence.tokens().enumerate() {
            let spaces = sentence.spaces(number);
            match token {
                Token::Word(text) => {
                    words.push(Word { text, region: 0, is_person: false, tag: None, spaces })
                }
                Token::Tag(indices) => {
                    words.extend(indices.iter().enumerate().map(|(place, &index)| {
                        let index = index as usize;
                        let is_person = self.objects[index] == "person";
                        let text = if is_person {
                            NAMES[index % NAMES.len()]
                        } else {
                            &self.objects[index]
                        };
                        let spaces = spaces.map(|[before, after]| {
                            [
                                if place == 0 { before } else { " " },
                                if place + 1 == indices.len() { after } else { "" },
                            ]
                        });
                        Word {
                            text,
                            region: index + 1,
                            is_person,
                            tag: Some((index, place)),
                            spaces,
                        }
                    }))
                }
            }
        }
        words
    }
}

/// Where `words` begin, if `text` ends with them and a space.
fn start_of_last(text: &str, words: &str) -> Option<usize> {
    let text = text.strip_suffix(' ')?;
    let (before, last) = text.split_at_checked(text.len().checked_sub(words.len())?)?;
    (last.eq_ignore_ascii_case(words) && !before.ends_with(char::is_alphanumeric))
        .then_some(before.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_written_name_is_its_tag_again() {
        let record = Record::from_text(vec!["person".into(); 3], "Is [2] or [0] Casey?", &[], &[]);
        let written =
            record.clone().unwrap().with_tags("Jessie's smiling at Casey and Riley, in [0, 1].");
        assert_eq!(written.parts(), ["", "[2]", r"'s smiling at Casey and Riley, in \[0, 1]."]);
        let numbered =
            record.unwrap().with_tags("Person 2 is by person 0, a salesperson 0 and person 9.");
        assert_eq!(numbered.to_string(), "[2] is by [0], a salesperson 0 and person 9.");
    }

    #[test]
    fn a_person_is_named_by_index_and_every_tag_keeps_its_box() {
        let line = serde_json::json!({
            "annot_id": "0", "img_fn": "i", "metadata_fn": "m",
            "objects": ["person", "cell phone", "person"],
            "question": ["Why", [2], [1]],
            "answer_choices": [[[0]], [[2, 0]], [""], [[2, 2]]],
            "rationale_choices": [[[0], [2]], ["b"], ["c"], ["d"]],
        });
        let record = Record::parse(line.to_string().as_bytes(), "val.jsonl".as_ref(), 1).unwrap();
        let Phrasing { question, given_answer, response } =
            record.phrasings(Task::Rationale(1)).swap_remove(0);
        let words = [question, given_answer, response].concat();
        let words: Vec<_> = words.iter().map(|word| (word.text, word.region)).collect();
        let (first, third) = ((NAMES[0], 1), (NAMES[2], 3));
        assert_eq!(words, [("Why", 0), third, ("cell phone", 2), third, first, first, third]);
    }
}
