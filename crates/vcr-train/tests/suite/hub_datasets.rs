//! A dataset by its name, from a mock of the hub.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;

use crate::support::{Sandbox, ended_with, files, json_of};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const STALLED: &str = "image_examples/train-00000";
const TRAIN: &str =
    "train --data lab/vcr --out run --preset scenes-vanilla --epochs 1 --predict submission.csv";

/// It sends half of the file [`STALLED`] the first time, and keeps that connection open.
struct Hub {
    address: String,
    /// Each request's first line and headers, in lower case.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    fn new(sandbox: &Sandbox) -> Self {
        let (listener, served) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), files(&sandbox.path("vcr")));
        let hub = Self {
            address: format!("http://{}", listener.local_addr().unwrap()),
            requests: Arc::default(),
        };
        let siblings =
            served.iter().map(|(name, bytes)| json!({"rfilename": name, "size": bytes.len()}));
        let listing = json!({"sha": COMMIT, "siblings": Vec::from_iter(siblings)}).to_string();
        let (requests, mut stalled) = (hub.requests.clone(), None);
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()))
                    .join("\n")
                    .to_lowercase();
                requests.lock().unwrap().push(request.clone());
                let path = request.split(' ').nth(1).unwrap();
                let from = request
                    .split_once("range: bytes=")
                    .map(|(_, rest)| rest.split('-').next().unwrap());
                let from: usize = from.map_or(0, |from| from.parse().unwrap());
                let file = path.strip_prefix(&format!("/datasets/lab/vcr/resolve/{COMMIT}/"));
                let (status, body) =
                    match file.map(|name| &served[std::path::Path::new(name)][from..]) {
                        Some(rest) => (if from > 0 { 206 } else { 200 }, rest),
                        None if path == "/api/datasets/lab/vcr/revision/main?blobs=true" => {
                            (200, listing.as_bytes())
                        }
                        None => (404, &[][..]),
                    };
                let stalls = path.contains(STALLED) && stalled.is_none();
                _ = write!(
                    stream,
                    "HTTP/1.1 {status} \r\ncontent-range: bytes {from}-\r\ncontent-length: {}\r\n\r\n",
                    body.len()
                );
                _ = stream.write_all(&body[..if stalls { body.len() / 2 } else { body.len() }]);
                if stalls {
                    stalled = Some(stream);
                }
            }
        });
        hub
    }

    /// A command that knows no other hub.
    fn command(&self, sandbox: &Sandbox, arguments: &str) -> Command {
        let mut command = sandbox.command(arguments);
        command.env_clear().env("HOME", sandbox.path("home")).env("HF_ENDPOINT", &self.address);
        command.env("HF_HUB_DOWNLOAD_TIMEOUT", "1");
        command
    }

    fn asked_for(&self, text: &str) -> Vec<String> {
        self.requests
            .lock()
            .unwrap()
            .iter()
            .filter(|request| request.contains(text))
            .cloned()
            .collect()
    }
}

#[test]
fn one_command_trains_and_predicts_and_an_interrupted_download_goes_on() {
    let sandbox = Sandbox::published();
    let hub = Hub::new(&sandbox);
    let mut first = hub.command(&sandbox, TRAIN).stderr(Stdio::piped()).spawn().unwrap();
    let log = BufReader::new(first.stderr.take().unwrap()).lines().map(Result::unwrap);
    let log = Vec::from_iter(log.take_while(|line| !line.contains("trying again"))).join("\n");
    first.kill().and_then(|()| first.wait()).unwrap();
    assert!(
        log.find("of disk for the download").unwrap() < log.find("downloading").unwrap(),
        "{log}"
    );
    std::thread::sleep(Duration::from_millis(50));

    ended_with(0, &mut hub.command(&sandbox, TRAIN));
    let stalled = hub.asked_for(STALLED);
    assert!(stalled.len() == 2 && stalled[1].contains("range: bytes="), "{stalled:?}");
    assert_eq!(
        (hub.asked_for("validation-00000").len(), hub.asked_for("questions/").len()),
        (1, 0)
    );
    sandbox
        .json("train --data scenes --out own --preset scenes-vanilla --epochs 1 --predict own.csv");
    assert_eq!(sandbox.read("submission.csv"), sandbox.read("own.csv"));

    // The run keeps to its commit, and needs the hub no more.
    assert!(sandbox.read("run/inputs.json").contains(&format!("lab/vcr@{COMMIT}")));
    let requests = hub.asked_for("").len();
    assert_eq!(
        json_of(hub.command(&sandbox, "eval run --json").env("HF_HUB_OFFLINE", "1"))["questions"],
        6
    );
    ended_with(1, &mut hub.command(&sandbox, "check --data scenes/vcr"));
    assert_eq!(hub.asked_for("").len(), requests);
}

#[test]
fn only_the_split_that_is_scored_is_downloaded() {
    let sandbox = Sandbox::published();
    let hub = Hub::new(&sandbox);
    sandbox.json("train --data scenes --out run --preset scenes-vanilla --epochs 1");
    for data in ["lab/vcr", "lab/vcr/image_examples"] {
        let scores = json_of(&mut hub.command(&sandbox, &format!("eval run --data {data} --json")));
        assert_eq!(scores["q_a"], sandbox.json("eval run")["q_a"]);
    }
    assert_eq!(hub.asked_for("/resolve/"), hub.asked_for("validation-"));
    let log = ended_with(1, &mut hub.command(&sandbox, "check --data lab/other")).stderr;
    assert!(String::from_utf8(log).unwrap().contains("nor a dataset on the hub"));
}
