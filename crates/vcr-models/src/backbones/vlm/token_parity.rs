//! Every pretrained tokeniser against `transformers`, from typed text to ids.
//! `xtask/peers/token_reference.py` writes the expected ones.

use std::path::{Path, PathBuf};

use vcr_data::batch::{TextEncoding, Units};
use vcr_data::{Record, Task, Vocabulary};

use super::Tags;
use super::chat::{Chat, Token};
use super::family::Family;
use crate::encoders::{SentenceTokenizer, read_json};

#[derive(serde::Deserialize)]
struct Expected {
    texts: Vec<String>,
    models: Vec<Model>,
}

#[derive(serde::Deserialize)]
struct Model {
    kind: String,
    folder: PathBuf,
    ids: Vec<Vec<u32>>,
}

fn siglip(folder: &Path, records: &[Record]) -> Vec<Vec<u32>> {
    let tokenizer = SentenceTokenizer::read(folder, 64, usize::MAX).unwrap();
    let ids = |record: &Record| tokenizer.ids(&record.written_out(Task::Answer).remove(0).unwrap());
    records.iter().map(ids).collect()
}

fn bert(folder: &Path, records: &[Record]) -> Vec<Vec<u32>> {
    let vocabulary = Vocabulary::read(&folder.join("tokenizer.json")).unwrap();
    let encoding = TextEncoding::new(vocabulary, Units::Pieces, usize::MAX);
    let ids = |record: &Record| {
        let candidate = encoding.encode(&record.phrasings(Task::Answer)[0], 1);
        candidate.question.iter().map(|piece| piece.id).collect()
    };
    records.iter().map(ids).collect()
}

fn smolvlm(folder: &Path, records: &[Record]) -> Vec<Vec<u32>> {
    let chat = Chat::read(folder, &Family::read(folder, &Default::default()).unwrap()).unwrap();
    let image = read_json(&folder.join("config.json")).unwrap()["image_token_id"].as_u64().unwrap();
    let encoding =
        TextEncoding::new(Vocabulary::default(), Units::Spans, usize::MAX).with_text(true);
    let ids = |record: &Record| {
        let candidate = encoding.encode(&record.phrasings(Task::Answer)[0], 1);
        let [question, _, answer] = Tags::Names.write(&candidate, &[]);
        let tokens =
            [chat.prompt([1, 1], &[&question]), chat.reply(&answer), vec![Token::Id(chat.end)]];
        let id = |token| if let Token::Id(id) = token { id } else { image as u32 };
        let is_repeat = |token: &Token| matches!(token, Token::Image(1..));
        tokens.concat().into_iter().filter(|token| !is_repeat(token)).map(id).collect()
    };
    records.iter().map(ids).collect()
}

#[test]
#[ignore = "needs ENCODER_REFERENCE, a folder from `token_reference.py`"]
fn pretrained_token_ids_match() {
    let file = PathBuf::from(std::env::var_os("ENCODER_REFERENCE").unwrap()).join("tokens.json");
    let Expected { texts, models } = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    let record =
        |text: &String| Record::from_text(Vec::new(), text, std::slice::from_ref(text), &[]);
    let records = texts.iter().map(record).collect::<Result<Vec<_>, _>>().unwrap();
    let mut wrong = Vec::new();
    for Model { kind, folder, ids } in models {
        let found = match &*kind {
            "siglip" => siglip(&folder, &records),
            "bert" => bert(&folder, &records),
            _ => smolvlm(&folder, &records),
        };
        let differing = Vec::from_iter((0..texts.len()).filter(|&at| found[at] != ids[at]));
        println!("{}: {} of {} differ", folder.display(), differing.len(), texts.len());
        wrong.extend(differing.iter().take(8).map(|&at| {
            format!("{kind}: {:?} gives {:?}, and not {:?}", texts[at], found[at], ids[at])
        }));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
