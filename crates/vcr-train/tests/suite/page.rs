//! The report, in a browser.

use serde_json::json;

use crate::chromium::Chromium;
use crate::real_data::real;
use crate::support::{Sandbox, json_of};

const HOSTILE: &str = "</script><script>document.title='taken'</script>";

#[test]
fn the_page_works_offline_and_shows_text_as_text() {
    let Some(browser) = Chromium::start() else { return };
    let sandbox = Sandbox::new();
    sandbox.edit_split("val", |records| records[0]["question"] = json!([HOSTILE, [0]]));
    sandbox.train("baseline", "--epochs 1 --align none");
    sandbox.train("=1+1", "--epochs 1");
    sandbox.json("report baseline =1+1 --out page.html");
    browser.requests();
    let address = browser.open(&sandbox.path("page.html"), 1200);

    let text = |selector| browser.text(selector);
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
    browser.wait_for("document.querySelector('[aria-pressed=true]').value == 'lowest'");
    browser.click("#more");
    assert_eq!(
        browser.evaluate("document.activeElement == document.querySelectorAll('.card')[6]"),
        true
    );
    let agreements = browser.evaluate(
        r"[...document.querySelectorAll('.card > .note')].map(n => +n.textContent.match(/of B (\d+) %, with wrong choices/)[1])",
    );
    let agreements: Vec<u32> = serde_json::from_value(agreements).unwrap();
    assert!(agreements.len() == 12 && agreements.is_sorted(), "{agreements:?}");

    let mut requests = browser.requests();
    requests.retain(|request| !request.starts_with("data:"));
    assert_eq!((requests, browser.console()), (vec![address], vec![]));
    browser.evaluate("console.error('the log is being read')");
    assert_eq!(browser.console().len(), 1);
}

#[test]
fn the_address_holds_what_is_shown_and_every_question_can_be_found() {
    let Some(browser) = Chromium::start() else { return };
    let sandbox = Sandbox::new();
    sandbox.edit_split("val", |records| records[9]["question"] = json!(["Why", "a", "Zebra", "?"]));
    for (run, options) in
        [("none", "--align none"), ("dot", "--align dot"), ("warm", "--set align.temperature=1")]
    {
        sandbox.train(run, &format!("--epochs 1 {options}"));
    }
    sandbox.json("report none dot warm --out page.html");
    browser.open(&sandbox.path("page.html"), 1200);
    let verdict = browser.text("#verdict");
    assert!(
        [" none", "95 % interval", "val split of data", "One seed"]
            .iter()
            .all(|part| verdict.contains(part)),
        "{verdict}"
    );
    assert!(
        ["align.temperature = 1", "1 of 1"]
            .iter()
            .all(|part| browser.text(".setup").contains(part))
    );

    let choose = |list: &str, value: &str| {
        browser.evaluate(&format!(
            "(e => (e.value = {value:?}, e.onchange()))(document.querySelector({list:?}))"
        ));
    };
    let shows = |a: &str, b: &str| {
        browser.wait_for(&format!(
            "[...document.querySelectorAll('.card figcaption b')].slice(0, 2).map(e => e.textContent) == 'A: {a},B: {b}' \
             && [byId('a'), byId('b')].map(e => e.selectedOptions[0].text) == '{a},{b}'"
        ));
    };
    shows("none", "dot");
    choose("#b", "2");
    shows("none", "warm");
    choose("#a", "1");
    shows("dot", "warm");
    browser.call("/back", json!({}));
    shows("none", "warm");

    let finds = |id: &str| {
        browser.wait_for(&format!(
            "[...document.querySelectorAll('.card .note a')].map(e => e.textContent) == '{id}'"
        ))
    };
    choose("#type", "why");
    finds("val-9");
    browser.call("/refresh", json!({}));
    finds("val-9");
    choose("#type", "");
    for (search, id) in [("zebra WHY", "val-9"), ("val-1", "val-1"), ("val-11", "val-11")] {
        browser.type_into("#search", search);
        finds(id);
    }
    let link = browser.evaluate("document.querySelector('.card .note a').href");
    browser.call("/url", json!({"url": "about:blank"}));
    browser.call("/url", json!({"url": link}));
    finds("val-11");
    shows("none", "warm");

    let saved = |name: &str| {
        browser.evaluate(&format!(
            "atob(document.querySelector('[download$={name:?}]').href.split(',')[1])"
        ))
    };
    for (name, start) in [("scores.csv", "table,variant"), (".tex", "% Needs"), (".svg", "<svg")] {
        assert!(saved(name).as_str().unwrap().starts_with(start), "{name}");
    }
    assert_eq!(browser.console(), [""; 0]);

    // More keys in a row than a browser lets change the address.
    browser.evaluate(
        "Array(300).fill(byId('search')).forEach((e, key) => (e.value = `x${key}`, e.oninput()))",
    );
    browser.type_into("#search", "zebra");
    finds("val-9");
}

fn fits_a_phone(browser: &Chromium, page: &std::path::Path) {
    browser.open(page, 390);
    let holds = |condition: &str| browser.holds(condition);
    holds("document.documentElement.scrollWidth <= 390");
    holds("document.querySelector('tbody th').getBoundingClientRect().width < 130");
    let labels_are_apart = "[...document.querySelectorAll('.photo svg')].every(svg => {
        const squares = [...svg.querySelectorAll('.label rect')].map(e => e.getBBox());
        const { width, height } = svg.viewBox.baseVal;
        const meet = (a, b) => Math.max(Math.abs(a.x - b.x), Math.abs(a.y - b.y)) < a.width - 0.01;
        const fits = (a) => a.x >= 0 && a.y >= 0 && a.x + a.width <= width + 0.01 && a.y + a.height <= height + 0.01;
        return squares.every(a => fits(a) && squares.every(b => a === b || !meet(a, b)));
    })";
    browser.click(".enlarge");
    holds(
        "(width => width > 300 && width <= 390)(document.querySelector('dialog[open] img').width)",
    );
    holds("document.querySelectorAll('dialog .label').length > 0");
    holds(labels_are_apart);
    assert!(browser.text("dialog figcaption").contains("[0] "));
}

#[test]
fn the_page_fits_a_phone_with_long_names_and_with_real_photographs() {
    let Some(browser) = Chromium::start() else { return };
    let (sandbox, name) = (Sandbox::new(), "a-very-long-name".repeat(8));
    sandbox.train(&name, "--epochs 1");
    sandbox.json(&format!("report {name} --out page.html"));
    fits_a_phone(&browser, &sandbox.path("page.html"));

    let Some(data) = real("vcr-sample", "the page with real photographs") else { return };
    json_of(
        sandbox
            .command("train --out real --preset scenes-vanilla --epochs 1 --json")
            .arg("--data")
            .arg(data),
    );
    sandbox.json("report real --out real.html");
    fits_a_phone(&browser, &sandbox.path("real.html"));
}
