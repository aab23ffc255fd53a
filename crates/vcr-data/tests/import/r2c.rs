use vcr_data::store::Manifest;
use vcr_data::{Record, Task};

use crate::workspace::{Rows, Workspace, assert_names, entries};

fn words(question: usize, record: &Record, task: Task) -> Rows {
    let given = if let Task::Rationale(answer) = task { answer as f32 } else { -1.0 };
    let candidates = record.phrasings(task).into_iter().enumerate();
    let rows = candidates.flat_map(|(choice, text)| {
        let words = text.question.len() + text.given_answer.len() + text.response.len();
        (0..words).map(move |word| vec![question as f32, given, choice as f32, word as f32])
    });
    rows.collect()
}

#[test]
fn a_labelled_question_has_two_entries_and_a_test_question_five() {
    let work = Workspace::new();
    for (name, count) in [("train", 8), ("val", 6), ("test", 10)] {
        let (split, imported) = (work.split(name), work.r2c(name, name).unwrap());
        let expected = split.records().iter().enumerate().flat_map(|(question, record)| {
            let givens = record.labels.map_or(0..=3, |labels| labels.answer..=labels.answer);
            let tasks = [Task::Answer].into_iter().chain(givens.map(Task::Rationale));
            tasks.map(move |task| words(question, record, task))
        });
        let data = split.text_fingerprint();
        let folder = Manifest::imported_folder(&work.path("features"), "words", "r2c", data);
        assert_eq!(entries(&folder), expected.collect::<Vec<_>>());
        assert_eq!(Manifest::read(&folder).unwrap().entries, count);
        assert_eq!(imported.stores, [folder]);
    }
}

#[test]
fn files_for_other_questions_are_refused() {
    let work = Workspace::new();
    let file = "bert_da_answer_val.h5";
    assert_names(work.refusal(work.r2c("train", "val")), file, "3", "is missing");

    let problem = work.refusal(work.r2c("test", "val"));
    assert_names(problem, "bert_da_rationale_val.h5", "0/ctx_rationale00", "is missing");

    work.edit("dataset/val.jsonl", r#"["are""#, r#"["So", "are""#);
    let fault = "has 7 rows for 8 words of val-1";
    assert_names(work.refusal(work.r2c("val", "val")), file, "1/ctx_answer0", fault);
}

#[test]
fn a_cut_off_file_is_refused_with_the_first_lost_group() {
    let work = Workspace::new();
    work.cut("r2c/bert_da_rationale_val.h5", 1);
    assert_names(work.refusal(work.r2c("val", "val")), "bert_da_rationale_val.h5", "2", "cut off");
}

#[test]
fn features_under_the_correct_answer_never_stand_in_for_another() {
    use vcr_data::batch::{Examples, TextEncoding, Units};
    use vcr_data::store::{FeatureStore, Manifest};
    use vcr_data::{Task, Vocabulary};

    let work = Workspace::new();
    let open = |imported: vcr_data::import::Imported| {
        FeatureStore::open(&imported.stores[0], &Manifest::read(&imported.stores[0]).unwrap())
            .unwrap()
    };
    let (split, regions) = (work.split("val"), open(work.tab_vcr("val", "val").unwrap()));
    let correct = split.records()[0].labels.unwrap().answer;
    let text = TextEncoding::new(Vocabulary::learn(&split), Units::Words, 64);
    let examples = Examples::new(split, text.into(), regions)
        .with_word_features(open(work.r2c("val", "val").unwrap()));
    for answer in 0..4 {
        let objects = examples
            .objects::<burn_flex::Flex>(&[0], burn::tensor::DType::F32, &Default::default())
            .unwrap();
        let error = examples.task_input(&[(0, Task::Rationale(answer))], objects).err();
        assert_eq!(
            error.is_some_and(|error| error.to_string().contains("correct answer only")),
            answer != correct
        );
    }
}
