//! The run's curves, as TensorBoard reads them: `Event` messages, framed as TFRecords.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use prost::Message;

use super::{Hyperparameters, State, StepOutcome, Terms};
use crate::Scores;

const PREFIX: &str = "events.out.tfevents.";
/// With it, a reader forgets every step from this event's on.
const SESSION_START: i32 = 1;

/// Appends to an event file of its own. Nothing changes on disk before the first event.
pub struct TensorBoardWriter {
    folder: PathBuf,
    /// Where the checkpoint stands. Any later event is of work that was lost.
    saved_step: i64,
    file: Option<File>,
    has_failed: bool,
}

impl TensorBoardWriter {
    pub fn new(folder: &Path, saved: &State) -> Self {
        Self { folder: folder.into(), saved_step: saved.step as i64, file: None, has_failed: false }
    }

    pub fn add_step(&mut self, step: usize, used: Hyperparameters, outcome: StepOutcome) {
        let Terms { loss, answer_loss, rationale_loss, align_loss, .. } = outcome.terms;
        let values = [
            ("loss", loss),
            ("answer_loss", answer_loss),
            ("rationale_loss", rationale_loss),
            ("align_loss", align_loss),
            ("gradient_norm", outcome.gradient_norm),
            ("learning_rate", used.learning_rate),
            ("lambda", used.lambda),
        ];
        let loss_scale = outcome.loss_scale.map(|scale| ("loss_scale", scale));
        self.add(step, "train", values.into_iter().chain(loss_scale));
    }

    pub fn add_validation(&mut self, step: usize, val: &Scores) {
        let scores = serde_json::json!(val);
        let scores = scores.as_object().into_iter().flatten().filter(|score| score.1.is_f64());
        self.add(step, "val", scores.filter_map(|(name, value)| Some((&**name, value.as_f64()?))));
    }

    /// Training matters more than its curves, so a failure only warns.
    fn add<'a>(&mut self, step: usize, group: &str, all: impl IntoIterator<Item = (&'a str, f64)>) {
        if self.has_failed {
            return;
        }
        let scalar = |(name, value)| Scalar {
            tag: format!("{group}/{name}"),
            simple_value: Some(value as f32),
        };
        let summary = Some(Summary { values: all.into_iter().map(scalar).collect() });
        if let Err(error) = self.append(&Event { step: step as i64, summary, ..Event::now() }) {
            warning!("{}: no more TensorBoard events are written: {error}", self.folder.display());
            self.has_failed = true;
        }
    }

    fn append(&mut self, event: &Event) -> anyhow::Result<()> {
        let file = match self.file.take() {
            Some(file) => file,
            None => self.start_file()?,
        };
        Ok(self.file.insert(file).write_all(&event.to_record())?)
    }

    /// Earlier files stay, since a running TensorBoard stops for good if the one that it reads is gone.
    fn start_file(&self) -> anyhow::Result<File> {
        let now = since_1970();
        let name = format!("{PREFIX}{}.{:09}", now.as_secs(), now.subsec_nanos());
        let mut file = File::create_new(self.folder.join(name))?;
        let session_log = Some(SessionLog { status: SESSION_START });
        file.write_all(
            &Event { file_version: Some("brain.Event:2".into()), ..Event::now() }.to_record(),
        )?;
        file.write_all(
            &Event { step: self.saved_step + 1, session_log, ..Event::now() }.to_record(),
        )?;
        Ok(file)
    }
}

/// TFRecord's masked CRC-32C.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The fields that we use of TensorBoard's `event.proto` and `summary.proto`.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// Optional, so that a 0 is written too.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

impl Event {
    fn now() -> Self {
        Self { wall_time: since_1970().as_secs_f64(), ..Self::default() }
    }

    fn to_record(&self) -> Vec<u8> {
        let message = self.encode_to_vec();
        let length = (message.len() as u64).to_le_bytes();
        [&length[..], &checksum(&length), &message, &checksum(&message)].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stops at the first record that is cut off or damaged.
    fn read_events(mut bytes: &[u8]) -> impl Iterator<Item = Event> {
        std::iter::from_fn(move || {
            let length = usize::try_from(u64::from_le_bytes(*bytes.first_chunk()?)).ok()?;
            let (message, rest) = bytes.get(12..)?.split_at_checked(length)?;
            bytes = rest.strip_prefix(&checksum(message))?;
            Event::decode(message).ok()
        })
    }

    fn take_steps(folder: &Path, saved_step: i64, last: usize) -> TensorBoardWriter {
        let mut curves =
            TensorBoardWriter { saved_step, ..TensorBoardWriter::new(folder, &State::default()) };
        let outcome =
            StepOutcome { terms: Default::default(), gradient_norm: 1.0, loss_scale: None };
        for step in saved_step as usize + 1..=last {
            curves.add_step(step, Hyperparameters::default(), outcome);
        }
        curves
    }

    #[test]
    fn a_resumed_run_keeps_its_files_and_a_reader_sees_each_step_once() {
        let folder = tempfile::tempdir().unwrap();
        for (saved_step, last) in [(0, 5), (3, 6), (6, 7)] {
            take_steps(folder.path(), saved_step, last);
        }
        let mut files =
            Vec::from_iter(folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()));
        files.sort();
        let mut steps = Vec::new();
        for file in &files {
            for event in read_events(&std::fs::read(file).unwrap()) {
                steps.retain(|&step| event.session_log.is_none() || step < event.step);
                steps.extend(event.summary.map(|_| event.step));
            }
        }
        assert_eq!((files.len(), steps), (3, Vec::from_iter(1..=7)));
    }

    #[test]
    fn a_record_has_the_bytes_that_tensorboard_writes() {
        let summary = Summary { values: vec![Scalar { tag: "a".into(), simple_value: Some(0.0) }] };
        let event = Event { wall_time: 2.0, step: 3, summary: Some(summary), ..Event::default() };
        let hex: String = event.to_record().iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(
            hex,
            "1700000000000000e7cef81e09000000000000004010032a0a0a080a01611500000000355dba69"
        );
    }
}
