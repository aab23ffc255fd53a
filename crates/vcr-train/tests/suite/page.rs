//! The report, in a browser.

use serde_json::json;

use crate::chromium::Chromium;
use crate::support::Sandbox;

const HOSTILE: &str = "</script><script>document.title='taken'</script>";

#[test]
fn the_page_works_offline_and_shows_text_as_text() {
    let Some(browser) = Chromium::start() else { return };
    let sandbox = Sandbox::new();
    sandbox.edit_split("val", |records| records[0]["question"] = json!([HOSTILE, [0]]));
    sandbox.train("baseline", "--epochs 1 --align none");
    sandbox.train("=1+1", "--epochs 1");
    sandbox.json("report baseline =1+1 --out page.html");
    let address = format!("file://{}", sandbox.path("page.html").display()).replace(' ', "%20");
    browser.requests();
    browser.call("/url", json!({"url": address}));

    let text = |selector: &str| {
        let text = browser.evaluate(&format!("document.querySelector({selector:?}).textContent"));
        text.as_str().unwrap().to_owned()
    };
    assert_eq!(text(".card h3"), format!("{HOSTILE} [0]"));
    assert_ne!(browser.evaluate("document.title"), "taken");
    assert!(["#table-0 table", ".card figure + figure"].iter().all(|at| text(at).contains("=1+1")));
    assert_eq!(browser.evaluate("[...document.images].every(i => i.naturalWidth > 0)"), true);

    let shades = || browser.evaluate("document.querySelector('.card .pictures').innerHTML");
    let before = shades();
    browser.hover(".card .choice:not(.shown)");
    assert_ne!(shades(), before);
    browser.hover(".card h3");
    assert_eq!(shades(), before);

    browser.click("#filters button:last-child");
    assert!(text("#filters [aria-pressed=true]").starts_with("Lowest agreement"));
    browser.click("#more");
    let agreements = browser.evaluate(
        r"[...document.querySelectorAll('.card > .note')].map(n => +n.textContent.match(/(\d+) %$/)[1])",
    );
    let agreements: Vec<u32> = serde_json::from_value(agreements).unwrap();
    assert!(agreements.len() == 12 && agreements.is_sorted(), "{agreements:?}");

    let mut requests = browser.requests();
    requests.retain(|request| !request.starts_with("data:"));
    assert_eq!((requests, browser.console()), (vec![address], vec![]));
    browser.evaluate("console.error('the log is being read')");
    assert_eq!(browser.console().len(), 1);
}
