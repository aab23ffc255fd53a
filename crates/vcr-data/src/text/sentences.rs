//! Whole sentences, for an encoder that gives each one vector.

use std::collections::HashMap;

use crate::{Record, Sentence, Split, Task, Token};

/// The distinct sentences of a split, in order of first use.
#[derive(Debug)]
pub(crate) struct Sentences {
    texts: Vec<String>,
    /// For each record, the places of its question, answers and rationales among `texts`.
    places: Vec<Vec<u32>>,
}

impl Record {
    /// For each candidate of a task: the question, any given answer, and the response. They are in
    /// lower case, and each tag is its objects' classes.
    pub fn written_out(&self, task: Task) -> Vec<Option<String>> {
        let texts: Vec<_> = self.sentences().map(|sentence| self.write_out(sentence)).collect();
        self.sentence_order(task).map(|place| Some(texts[place?].clone())).collect()
    }

    fn sentence_order(&self, task: Task) -> impl Iterator<Item = Option<usize>> + use<> {
        let (given, first) = match task {
            Task::Answer => (None, 1),
            Task::Rationale(answer) => (Some(1 + answer), 1 + self.answer_choices.len()),
        };
        (first..first + self.choices(task).len())
            .flat_map(move |choice| [Some(0), given, Some(choice)])
    }

    fn write_out(&self, sentence: &Sentence) -> String {
        let mut text = String::new();
        for (number, token) in sentence.tokens().enumerate() {
            let [before, after] =
                sentence.spaces(number).unwrap_or([if number == 0 { "" } else { " " }, ""]);
            text += before;
            match token {
                Token::Word(word) => text += word,
                Token::Tag(tag) => {
                    let classes = tag.iter().map(|&index| &*self.objects[index as usize]);
                    text += &Vec::from_iter(classes).join(" and ");
                }
            }
            text += after;
        }
        text.to_lowercase()
    }
}

impl Split {
    /// Each distinct sentence once, [written out](Record::written_out).
    pub fn distinct_sentences(&self) -> &[String] {
        &self.sentences().texts
    }

    /// The places among those of a task's sentences.
    pub(crate) fn sentence_places(
        &self,
        question: usize,
        task: Task,
    ) -> impl Iterator<Item = Option<usize>> {
        let places = &self.sentences().places[question];
        self.records()[question].sentence_order(task).map(|place| Some(places[place?] as usize))
    }

    fn sentences(&self) -> &Sentences {
        self.sentences.get_or_init(|| {
            let mut known = HashMap::new();
            let mut place_of = |text| {
                let next = known.len() as u32;
                *known.entry(text).or_insert(next)
            };
            let places = (self.records().iter())
                .map(|record| {
                    record
                        .sentences()
                        .map(|sentence| place_of(record.write_out(sentence)))
                        .collect()
                })
                .collect();
            let mut texts = vec![String::new(); known.len()];
            known.into_iter().for_each(|(text, place)| texts[place as usize] = text);
            Sentences { texts, places }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_is_written_as_its_classes() {
        let texts = |texts: [&str; 2]| texts.map(String::from);
        let (answers, rationales) = (texts(["No", "[1, 0] Do"]), texts(["a", "b"]));
        let record =
            Record::from_text(texts(["person", "dog"]).into(), "Is [0] in?", &answers, &rationales);
        let written = record.unwrap().written_out(Task::Rationale(1));
        let written: Vec<_> = written.iter().flatten().collect();
        let (question, answer) = ("is person in?", "dog and person do");
        assert_eq!(written, [question, answer, "a", question, answer, "b"]);
    }
}
