//! Headless Chromium, driven through the few WebDriver calls that the tests need.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

pub struct Chromium {
    driver: Child,
    address: String,
}

impl Chromium {
    /// Says so loudly if there is no `chromedriver`.
    pub fn start() -> Option<Self> {
        let launch = || {
            let mut driver =
                Command::new("chromedriver").arg("--port=0").stdout(Stdio::piped()).spawn().ok()?;
            let lines = BufReader::new(driver.stdout.as_mut().unwrap()).lines();
            let line = lines.map(Result::unwrap).find(|line| line.contains("started successfully"));
            Some(line.map(|line| (driver, line)))
        };
        // It can exit at its start while other tests are taking ports.
        let Some(started) = launch().map(|first| first.or_else(|| launch()?)) else {
            // Past the test harness, which would hide it.
            _ = writeln!(std::io::stderr(), "SKIPPED: the browser test needs `chromedriver`");
            return None;
        };
        let (driver, line) = started.expect("`chromedriver` must start");
        let port = line.trim_matches(|c: char| !c.is_ascii_digit());
        let mut browser = Self { address: format!("http://127.0.0.1:{port}/session"), driver };

        // Chromium's sandbox does not start in most containers, and the page is our own.
        let flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"];
        let options = json!({
            "goog:chromeOptions": {"args": flags},
            "goog:loggingPrefs": {"browser": "ALL", "performance": "ALL"},
        });
        let session = browser.call("", json!({"capabilities": {"alwaysMatch": options}}));
        browser.address += &format!("/{}", session["sessionId"].as_str().unwrap());
        Some(browser)
    }

    pub fn call(&self, path: &str, body: Value) -> Value {
        let response =
            ureq::post(&format!("{}{path}", self.address)).send_string(&body.to_string());
        let text = ureq::OrAnyStatus::or_any_status(response).unwrap().into_string().unwrap();
        let value = serde_json::from_str::<Value>(&text).unwrap()["value"].take();
        assert!(value["error"].is_null(), "{path}: {value}");
        value
    }

    /// The value of a JavaScript expression.
    pub fn evaluate(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    pub fn holds(&self, condition: &str) {
        assert_eq!(self.evaluate(condition), true, "{condition}");
    }

    pub fn press(&self, keys: &[&str]) {
        let strokes = keys
            .iter()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes)});
        self.call("/actions", json!({"actions": [keyboard]}));
    }

    /// Moves the mouse onto the first element that `selector` finds, and then does `more`.
    fn point_at(&self, selector: &str, more: &[Value]) {
        let element = self.evaluate(&format!(
            "(e => (e.scrollIntoView({{block: 'center', behavior: 'instant'}}), e))(document.querySelector({selector:?}))"
        ));
        let actions = [&[json!({"type": "pointerMove", "origin": element, "x": 0, "y": 0})], more];
        let mouse = json!({"type": "pointer", "id": "mouse", "actions": actions.concat()});
        self.call("/actions", json!({"actions": [mouse]}));
    }

    pub fn hover(&self, selector: &str) {
        self.point_at(selector, &[]);
    }

    pub fn click(&self, selector: &str) {
        let presses = ["pointerDown", "pointerUp"].map(|kind| json!({"type": kind, "button": 0}));
        self.point_at(selector, &presses);
    }

    /// Waits until a JavaScript expression is true, since a changed address is handled later.
    pub fn wait_for(&self, condition: &str) {
        let script = format!(
            "const poll = () => ({condition}) ? arguments[0]() : setTimeout(poll, 10); poll()"
        );
        self.call("/execute/async", json!({"script": script, "args": []}));
    }

    /// Replaces the text of the first element that `selector` finds, key by key.
    pub fn type_into(&self, selector: &str, text: &str) {
        let element = self
            .evaluate(&format!("(e => (e.value = '', e))(document.querySelector({selector:?}))"));
        let id = element.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.call(&format!("/element/{id}/value"), json!({"text": text}));
    }

    pub fn text(&self, selector: &str) -> String {
        let text = self.evaluate(&format!("document.querySelector({selector:?}).textContent"));
        text.as_str().unwrap().into()
    }

    /// Opens a file on a screen of this width, and returns its address.
    pub fn open(&self, file: &std::path::Path, width: u32) -> String {
        let screen =
            json!({"width": width, "height": 844, "deviceScaleFactor": 1, "mobile": false});
        self.call(
            "/goog/cdp/execute",
            json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": screen}),
        );
        let address = format!("file://{}", file.display()).replace(' ', "%20");
        self.call("/url", json!({"url": address}));
        address
    }

    /// What the console has got since the last call.
    pub fn console(&self) -> Vec<String> {
        self.log("browser")
    }

    /// The addresses that the page has asked for since the last call.
    pub fn requests(&self) -> Vec<String> {
        let events = self.log("performance").into_iter();
        (events.map(|event| serde_json::from_str::<Value>(&event).unwrap()["message"].take()))
            .filter(|event| event["method"] == "Network.requestWillBeSent")
            .map(|event| event["params"]["request"]["url"].as_str().unwrap().into())
            .collect()
    }

    fn log(&self, kind: &str) -> Vec<String> {
        let entries = self.call("/se/log", json!({"type": kind}));
        entries.as_array().unwrap().iter().map(|e| e["message"].as_str().unwrap().into()).collect()
    }
}

impl Drop for Chromium {
    fn drop(&mut self) {
        _ = ureq::delete(&self.address).call();
        _ = self.driver.kill().and_then(|()| self.driver.wait());
    }
}
