//! The run's curves, as TensorBoard reads them: `Event` messages, framed as TFRecords.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use prost::Message;
use vcr_data::files::write_atomically;

use super::{Hyperparameters, State, StepOutcome, Terms};
use crate::Scores;

const PREFIX: &str = "events.out.tfevents.";
/// With it, a reader that is running forgets every step from this event's on.
const SESSION_START: i32 = 1;

/// Appends to the run's one event file. Nothing changes on disk before the first event.
pub struct Curves {
    folder: PathBuf,
    /// Where the checkpoint stands. Any later event is of work that was lost.
    saved_step: i64,
    is_validated: bool,
    file: Option<File>,
    has_failed: bool,
}

impl Curves {
    pub fn new(folder: &Path, saved: &State) -> Self {
        Self {
            folder: folder.into(),
            saved_step: saved.step as i64,
            is_validated: saved.is_validated(),
            file: None,
            has_failed: false,
        }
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

    /// Copies the saved steps to a new file. A running TensorBoard would not notice a shorter one.
    fn start_file(&self) -> anyhow::Result<File> {
        let earlier = event_files(&self.folder)?;
        let bytes = earlier.last().map(std::fs::read).transpose()?.unwrap_or_default();
        let header = [
            Event { file_version: Some("brain.Event:2".into()), ..Event::now() },
            Event { session_log: Some(SessionLog { status: SESSION_START }), ..Event::now() },
        ];
        let now = since_1970();
        let name = format!("{PREFIX}{}.{:09}", now.as_secs(), now.subsec_nanos());
        let path = self.folder.join(name);
        write_atomically(&path, |file| {
            let kept = read_events(&bytes).filter(|event| self.is_saved(event));
            header.into_iter().chain(kept).try_for_each(|event| file.write_all(&event.to_record()))
        })?;
        earlier.iter().try_for_each(std::fs::remove_file)?;
        Ok(File::options().append(true).open(path)?)
    }

    fn is_saved(&self, event: &Event) -> bool {
        let Some(summary) = &event.summary else { return false };
        let is_validation = summary.values.iter().any(|value| value.tag.starts_with("val/"));
        if is_validation && !self.is_validated {
            (1..self.saved_step).contains(&event.step)
        } else {
            (1..=self.saved_step).contains(&event.step)
        }
    }
}

/// The oldest comes first.
fn event_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        // Other writers put their host's name after the time.
        let name = entry.file_name();
        let time = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
        if time.is_some_and(|time| time.parse::<f64>().is_ok()) {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}

/// Stops at the first record that is cut off or damaged.
fn read_events(mut bytes: &[u8]) -> impl Iterator<Item = Event> {
    std::iter::from_fn(move || {
        let length = usize::try_from(u64::from_le_bytes(*bytes.first_chunk()?)).ok()?;
        let (message, rest) = bytes.get(12..)?.split_at_checked(length)?;
        bytes = rest.strip_prefix(&checksum(message))?;
        Event::decode(message).ok()
    })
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

    fn take_steps(folder: &Path, saved_step: i64, is_validated: bool, last: usize) -> Curves {
        let mut curves =
            Curves { saved_step, is_validated, ..Curves::new(folder, &State::default()) };
        let outcome =
            StepOutcome { terms: Default::default(), gradient_norm: 1.0, loss_scale: None };
        for step in saved_step as usize + 1..=last {
            curves.add_step(step, Hyperparameters::default(), outcome);
        }
        curves
    }

    fn steps_of(folder: &Path, tag: &str) -> Vec<i64> {
        let [file] = &event_files(folder).unwrap()[..] else { panic!("one file is expected") };
        let has_tag = |summary: &Summary| summary.values.iter().any(|value| value.tag == tag);
        let bytes = std::fs::read(file).unwrap();
        let events = read_events(&bytes).filter(|e| e.summary.as_ref().is_some_and(has_tag));
        events.map(|event| event.step).collect()
    }

    #[test]
    fn a_resumed_run_has_each_step_and_each_validation_once() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, val) = (folder.path(), Scores::default());
        let foreign = folder.join(format!("{PREFIX}1.host"));
        std::fs::write(&foreign, "").unwrap();
        take_steps(folder, 0, false, 3).add_validation(3, &val);
        // The checkpoint of step 3 is from before that validation.
        take_steps(folder, 3, false, 3).add_validation(3, &val);
        let cut_off = take_steps(folder, 3, true, 6).file.unwrap();
        cut_off.set_len(cut_off.metadata().unwrap().len() - 5).unwrap();
        take_steps(folder, 4, false, 6).add_validation(6, &val);
        assert_eq!(steps_of(folder, "train/loss"), [1, 2, 3, 4, 5, 6]);
        assert_eq!(steps_of(folder, "val/q_a"), [3, 6]);
        assert!(foreign.exists());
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
