//! Downloads, from a mock of the hub.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::pretrained::with_tiny_encoders;
use crate::support::{SMOLVLM, Sandbox, ended_with, files, json_of};

const PREPARE: &str = "prepare --data data --json --set objects.encoder=lab/net";
const WEIGHTS: &str = "model.safetensors";

#[derive(Default)]
struct Served {
    /// The files of each commit. The last is `main`, and the first has the tag `v1`.
    commits: Vec<HashMap<&'static str, Vec<u8>>>,
    /// How the next downloads of the weights fail: with a status, or at 200 by breaking off.
    failures: VecDeque<u16>,
    /// The header of such a status, in place of `retry-after: 0`.
    wait: Option<&'static str>,
    /// Whether it refuses connections for a while after a failure.
    has_outages: bool,
    /// Where the weights are, if not here.
    store: Option<String>,
    /// Each request's first line and headers, in lower case.
    requests: Vec<String>,
}

struct Hub {
    address: String,
    served: Arc<Mutex<Served>>,
}

fn commit(number: usize) -> String {
    format!("{number:040x}")
}

impl Hub {
    fn new(sandbox: &Sandbox) -> Self {
        let mut listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = listener.local_addr().unwrap();
        let hub = Self { address: format!("http://{socket}"), served: Arc::default() };
        hub.publish(sandbox);
        let served = hub.served.clone();
        std::thread::spawn(move || {
            while let Ok((stream, _)) = listener.accept() {
                let has_failed = served.lock().unwrap().answer(stream);
                if has_failed && served.lock().unwrap().has_outages {
                    drop(listener);
                    std::thread::sleep(std::time::Duration::from_millis(2500));
                    listener = TcpListener::bind(socket).unwrap();
                }
            }
        });
        hub
    }

    fn publish(&self, sandbox: &Sandbox) {
        let weights = std::fs::read(sandbox.path("tiny/resnet/model.safetensors")).unwrap();
        self.served().commits.push([(WEIGHTS, weights)].into());
    }

    fn served(&self) -> MutexGuard<'_, Served> {
        self.served.lock().unwrap()
    }

    fn downloads(&self) -> Vec<String> {
        let mut requests = self.served().requests.clone();
        requests.retain(|request| request.starts_with("get") && request.contains(WEIGHTS));
        requests
    }

    /// A command that knows no other hub, and has the home folder `home`.
    fn command(&self, sandbox: &Sandbox, arguments: &str, home: &str) -> Command {
        let mut command = sandbox.command(arguments);
        command.env_clear().env("HOME", sandbox.path(home)).env("HF_ENDPOINT", &self.address);
        command
    }
}

impl Served {
    /// Returns whether it has failed on purpose.
    fn answer(&mut self, mut stream: TcpStream) -> bool {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let request =
            Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n").to_lowercase();
        self.requests.push(request.clone());
        let (is_get, path) = (request.starts_with("get"), request.split(' ').nth(1).unwrap());
        let parts: Vec<_> = path.rsplit('/').collect();
        let number = match parts[1] {
            "main" => self.commits.len() - 1,
            "v1" => 0,
            commit => usize::from_str_radix(commit, 16).unwrap(),
        };
        let from =
            request.split_once("range: bytes=").map(|(_, rest)| rest.split('-').next().unwrap());
        let from: usize = from.map_or(0, |from| from.parse().unwrap());
        let file = self.commits[number].get(parts[0]).map(|bytes| &bytes[from..]);
        let failure = (is_get && parts[0] == WEIGHTS).then(|| self.failures.pop_front()).flatten();
        let named = format!("x-repo-commit: {}\r\n", commit(number));
        let (status, headers, body) = match (file, &self.store, failure) {
            _ if parts[4] == "old" => {
                (307, format!("location: {}\r\n", path.replace("old", "lab")), &[][..])
            }
            (None, ..) => (404, String::new(), &[][..]),
            (_, Some(store), _) => (302, format!("{named}location: {store}{path}\r\n"), &[][..]),
            (_, _, Some(status @ 400..)) => {
                (status, format!("{}\r\n", self.wait.unwrap_or("retry-after: 0")), &[][..])
            }
            (Some(rest), ..) if from > 0 => {
                (206, format!("content-range: bytes {from}-\r\n"), rest)
            }
            (Some(whole), ..) => (200, named, whole),
        };
        let sent = if !is_get {
            0
        } else if failure.is_some() {
            body.len() / 2
        } else {
            body.len()
        };
        _ = write!(stream, "HTTP/1.1 {status} \r\n{headers}content-length: {}\r\n\r\n", body.len());
        _ = stream.write_all(&body[..sent]);
        failure.is_some()
    }
}

#[test]
fn an_exported_run_comes_by_name() {
    let (sandbox, author) = (with_tiny_encoders(), Sandbox::trained("scenes-vanilla"));
    author.json("export run --out shared");
    sandbox.copy_in(&author.path("data"), "theirs");
    let hub = Hub::new(&sandbox);
    let served = files(&author.path("shared")).into_iter();
    hub.served()
        .commits
        .push(served.map(|(name, bytes)| (&*name.display().to_string().leak(), bytes)).collect());
    let found = |arguments| json_of(hub.command(&sandbox, arguments, "home").arg("--json"));
    let scores = author.json("eval run");
    assert_eq!(found("eval lab/model --data theirs"), scores);
    assert_eq!(found("train --init lab/model --data theirs --epochs 0 --out tuned"), scores);

    // A slip in a local path stays local.
    let requests = hub.served().requests.len();
    ended_with(1, &mut hub.command(&sandbox, "eval theirs/model", "home"));
    assert_eq!(hub.served().requests.len(), requests);
    sandbox.refuses("eval lab/other", &["not a run folder", "hub"]);
}

#[test]
fn a_sharded_model_comes_by_name_and_then_needs_no_hub() {
    let (sandbox, local) = (with_tiny_encoders(), Sandbox::with_model(SMOLVLM));
    let hub = Hub::new(&sandbox);
    let served = files(&local.path("smolvlm")).into_iter();
    hub.served()
        .commits
        .push(served.map(|(name, bytes)| (&*name.display().to_string().leak(), bytes)).collect());
    let train = format!(
        "train --data data --out run --epochs 0 --json --preset {SMOLVLM} --set text.model=lab/chat"
    );
    let scores = json_of(&mut hub.command(&sandbox, &train, "home"));
    let offline =
        |arguments| json_of(hub.command(&sandbox, arguments, "home").env("HF_HUB_OFFLINE", "1"));
    assert_eq!(offline("eval run --json"), scores);
    offline("export run --out peft --peft --json");
    let config: serde_json::Value =
        serde_json::from_str(&sandbox.read("peft/adapter_config.json")).unwrap();
    assert_eq!([&config["base_model_name_or_path"], &config["revision"]], ["lab/chat", &commit(1)]);
    assert!(sandbox.read("peft/README.md").contains("\nbase_model: \"lab/chat\"\n"));
}

#[test]
fn eight_processes_download_once_and_then_need_no_network() {
    let sandbox = with_tiny_encoders();
    sandbox.refuses(PREPARE, &["lab/net", "HF_HUB_OFFLINE"]);
    let hub = Hub::new(&sandbox);
    let mut online = hub.command(&sandbox, PREPARE, "home");
    online.env("HF_HUB_CACHE", sandbox.path("cache")).stdout(Stdio::null()).stderr(Stdio::null());
    for mut child in [(); 8].map(|()| online.spawn().unwrap()) {
        assert!(child.wait().unwrap().success());
    }
    assert_eq!(hub.downloads().len(), 1);
    let local = sandbox.json("prepare --data data --set objects.encoder=tiny/resnet");
    assert_eq!(json_of(&mut sandbox.command(PREPARE)), local);
}

#[test]
fn a_download_goes_on_after_a_reset_and_a_busy_hub() {
    let sandbox = with_tiny_encoders();
    let hub = Hub::new(&sandbox);
    hub.served().failures = [429, 200, 503].into();
    let downloaded = json_of(&mut hub.command(&sandbox, PREPARE, "home"));
    assert_eq!(downloaded, sandbox.json("prepare --data data --set objects.encoder=tiny/resnet"));
    let ranges: Vec<_> = hub.downloads().iter().map(|request| request.contains("range:")).collect();
    assert_eq!(ranges, [false, false, true, true]);

    hub.served().failures = [503; 9].into();
    ended_with(1, &mut hub.command(&sandbox, PREPARE, "other"));
    assert_eq!(hub.served().failures.len(), 3);
}

#[test]
fn a_download_waits_out_the_rate_limit_and_an_outage() {
    let sandbox = with_tiny_encoders();
    let hub = Hub::new(&sandbox);
    let log = |status, home| {
        String::from_utf8(ended_with(status, &mut hub.command(&sandbox, PREPARE, home)).stderr)
            .unwrap()
    };
    hub.served().failures = [429].into();
    hub.served().wait = Some("ratelimit: \"resolvers\";r=0;t=2");
    let limited = log(0, "limited");
    assert!(limited.contains("trying again in 3 s"), "{limited}");

    hub.served().failures = [200].into();
    hub.served().has_outages = true;
    log(0, "cut");
    assert!(hub.downloads().pop().unwrap().contains("range:"));

    hub.served().failures = [401].into();
    hub.served().has_outages = false;
    let mut command = hub.command(&sandbox, PREPARE, "refused");
    let refused = String::from_utf8(ended_with(1, command.env("HF_TOKEN", "old")).stderr).unwrap();
    assert!(refused.contains("expired") && !refused.contains("set HF_TOKEN"), "{refused}");
}

#[test]
fn a_hub_that_has_never_answered_is_not_waited_for() {
    let sandbox = with_tiny_encoders();
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let hub = Hub { address: format!("http://{closed}"), served: Arc::default() };
    let log = String::from_utf8(ended_with(1, &mut hub.command(&sandbox, PREPARE, "home")).stderr)
        .unwrap();
    assert!(log.contains("cannot get") && !log.contains("trying again"), "{log}");
}

#[test]
fn a_run_and_a_study_keep_their_revision_when_the_model_is_updated() {
    let sandbox = with_tiny_encoders();
    let hub = Hub::new(&sandbox);
    let json =
        |arguments: &str, home| json_of(hub.command(&sandbox, arguments, home).arg("--json"));
    let options = "--data data --set train.epochs=1 --set objects.encoder=lab/net";
    sandbox.write("one.toml", "[[variants]]\nname = 'only'");
    let scores = json(&format!("train --out run {options}"), "first");
    json(&format!("study one.toml --out study --seeds 1 {options}"), "first");
    let stores = json(&format!("prepare {options}"), "first");

    sandbox.edit_weights("tiny/resnet/model.safetensors", |weights| {
        weights.get_mut("conv1.weight").unwrap().1[0] += 1.0;
    });
    hub.publish(&sandbox);
    assert_ne!(json(&format!("prepare {options}"), "second"), stores);
    assert_eq!(json("eval run", "second"), scores);
    json("train --data data --out run --resume --epochs 2", "second");
    for _ in 0..2 {
        json(&format!("study one.toml --out study --seeds 2 {options}"), "second");
    }
    for revision in ["v1", &commit(0)] {
        assert_eq!(json(&format!("prepare {options}@{revision}"), "third"), stores);
    }
}

#[test]
fn the_token_is_the_python_clients_and_goes_only_to_the_hub() {
    let sandbox = with_tiny_encoders();
    let (hub, store) = (Hub::new(&sandbox), Hub::new(&sandbox));
    hub.served().store = Some(store.address.clone());
    for (file, token) in
        [("home/.cache/huggingface", "own"), ("scratch", "stranger"), ("xdg/huggingface", "xdg")]
    {
        std::fs::create_dir_all(sandbox.path(file)).unwrap();
        sandbox.write(&format!("{file}/token"), format!("{token}\n"));
    }
    let cases = [
        (("HF_TOKEN", ""), Some("own")),
        (("HF_TOKEN", " given\n"), Some("given")),
        (("HUGGING_FACE_HUB_TOKEN", "older"), Some("older")),
        (("HF_TOKEN_PATH", "~/../xdg/huggingface/token"), Some("xdg")),
        (("XDG_CACHE_HOME", "xdg"), Some("xdg")),
        (("HF_HOME", "$HOME/empty"), None),
        (("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), None),
    ];
    for (index, ((name, value), expected)) in cases.into_iter().enumerate() {
        let mut command = hub.command(&sandbox, &PREPARE.replace("lab", "old"), "home");
        ended_with(0, command.env("HF_HUB_CACHE", format!("scratch/{index}")).env(name, value));
        let request = hub.downloads().pop().unwrap();
        let token = request.lines().find_map(|line| line.strip_prefix("authorization: bearer "));
        assert_eq!(token, expected, "{name}={value}");
    }
    let downloads = store.downloads();
    assert!(downloads.len() == cases.len() && !downloads.concat().contains("authorization"));
}

#[test]
fn a_proxy_is_used_for_its_scheme_unless_no_proxy_names_the_hub() {
    let sandbox = with_tiny_encoders();
    let (hub, proxy) = (Hub::new(&sandbox), Hub::new(&sandbox));
    for (home, variable, no_proxy, is_used) in [
        ("a", "http_proxy", "example.org", true),
        ("b", "http_proxy", "example.org, 127.0.0.1", false),
        ("c", "HTTPS_PROXY", "", false),
    ] {
        let mut command = hub.command(&sandbox, PREPARE, home);
        ended_with(0, command.env(variable, &proxy.address).env("NO_PROXY", no_proxy));
        assert_eq!(std::mem::take(&mut proxy.served().requests).is_empty(), !is_used, "{home}");
    }
}

#[test]
fn a_model_is_judged_by_its_settings_before_its_weights_are_downloaded() {
    let sandbox = with_tiny_encoders();
    let hub = Hub::new(&sandbox);
    hub.served().commits[0].insert("config.json", br#"{"architecture": "seresnet50"}"#.into());
    let log = String::from_utf8(ended_with(1, &mut hub.command(&sandbox, PREPARE, "home")).stderr)
        .unwrap();
    assert!(
        log.contains("seresnet50") && log.contains("timm/resnet50") && hub.downloads().is_empty(),
        "{log}"
    );
}
