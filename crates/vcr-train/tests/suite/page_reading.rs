//! The report as a new reader meets it, in a browser.

use serde_json::json;

use crate::chromium::Chromium;
use crate::support::Sandbox;

const TAB: &str = "\u{e004}";
const ENTER: &str = "\u{e007}";

fn two_runs(edit: impl FnOnce(&mut Vec<serde_json::Value>)) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.edit_split("val", edit);
    sandbox.train("none", "--epochs 1 --align none");
    sandbox.train("dot", "--epochs 1 --seed 1");
    sandbox.json("report none dot --out page.html");
    sandbox
}

fn saved(browser: &Chromium, name: &str) -> String {
    let address = format!("document.querySelector('[download$={name:?}]').href");
    browser.evaluate(&format!("atob({address}.split(',')[1])")).as_str().unwrap().into()
}

#[test]
fn shown_cards_and_a_pinned_choice_stay() {
    let Some(browser) = Chromium::start() else { return };
    let sandbox = two_runs(|_| ());
    browser.open(&sandbox.path("page.html"), 1200);
    let has_cards = |count| browser.wait_for(&format!("byId('cards').children.length == {count}"));
    browser.click("#more");
    browser.call("/refresh", json!({}));
    has_cards(12);
    browser.click("#filters [value=lowest]");
    has_cards(6);
    browser.call("/back", json!({}));
    has_cards(12);

    // Tabbing through the choices ends at a picture, which shows the correct one again.
    let correct = browser.text(".choice.pinned .text");
    browser.evaluate("document.querySelector('.choice').focus()");
    browser.press(&[TAB, TAB, TAB, TAB, ENTER]);
    assert_eq!(browser.text("dialog[open] .named"), format!("The correct answer: {correct}"));
    browser.click("dialog");

    let wrong = browser.text(".choice:not(.pinned) .text");
    browser.click(".choice:not(.pinned)");
    browser.click(".enlarge");
    assert_eq!(browser.text("dialog[open] .named"), format!("A wrong answer: {wrong}"));
    browser.holds("(e => e.scrollHeight <= e.clientHeight && e.getBoundingClientRect().bottom <= innerHeight)(byId('enlarged'))");
}

#[test]
fn search_takes_whole_words_and_phrases_and_marks_them() {
    let Some(browser) = Chromium::start() else { return };
    let sandbox = two_runs(|records| {
        for (record, text) in records.iter_mut().zip(["old man", "man old", "many women"]) {
            record["question"] = json!(Vec::from_iter(text.split(' ')));
        }
    });
    browser.open(&sandbox.path("page.html"), 1200);
    for (search, found, marked) in
        [("Man", "val-0,val-1", "man,man"), ("\"old man\"", "val-0", "old man")]
    {
        browser.type_into("#search", search);
        let texts = |selector| {
            format!("[...document.querySelectorAll('{selector}')].map(e => e.textContent)")
        };
        browser.wait_for(&format!("{} == '{found}'", texts(".card .note a")));
        browser.holds(&format!("{} == '{marked}'", texts(".card mark")));
    }
}

#[test]
fn filters_exports_and_charts_say_what_they_show() {
    let Some(browser) = Chromium::start() else { return };
    let sandbox = two_runs(|_| ());
    browser.open(&sandbox.path("page.html"), 1200);
    let [a, b] = ["none", "dot"].map(|run| {
        sandbox.json(&format!("eval {run} --dump {run}.jsonl"));
        let is_right = |line: &serde_json::Value| {
            let shares = crate::support::numbers(&line["answers"]["probabilities"]);
            shares
                .iter()
                .all(|&share| share <= shares[line["answer_label"].as_u64().unwrap() as usize])
        };
        Vec::from_iter(sandbox.lines(&format!("{run}.jsonl")).iter().map(is_right))
    });
    let only_a = a.iter().zip(&b).filter(|&(&a, &b)| a && !b).count();
    assert_eq!(
        browser.text("#filters [value=answer-a]"),
        format!("Only A has the answer right{only_a}")
    );
    assert!(browser.text("#filters [value=only-a]").contains("both tasks"));
    assert!(browser.text("#verdict").contains("Not clearly above chance, which is 25.0 %"));
    assert!(
        browser.text("dl").contains("in percent") && browser.text(".card .note").contains(" %")
    );

    for name in ["scores.csv", "seeds.csv", ".md", ".tex", ".svg"] {
        let text = saved(&browser, name);
        assert!(["val", "data", "scenes"].iter().all(|word| text.contains(word)), "{name}: {text}");
    }
    assert!(saved(&browser, ".tex").contains(r"\resizebox{\ifdim\width>\linewidth"));
    browser.holds(
        "(titles => titles.length > 1 && new Set(titles).size == titles.length)([...document.querySelectorAll('#table-0 figure > svg')].map(e => e.querySelector('text').textContent))",
    );

    // The printable width of A4.
    browser.open(&sandbox.path("page.html"), 718);
    browser.call(
        "/goog/cdp/execute",
        json!({"cmd": "Emulation.setEmulatedMedia", "params": {"media": "print"}}),
    );
    browser.holds("[...document.querySelectorAll('.scrolls table')].every(e => e.getBoundingClientRect().right <= 718)");
}

#[test]
fn a_control_is_never_the_headline() {
    let Some(browser) = Chromium::start() else { return };
    // None of them learns, and of equal rows the last would lead.
    let sandbox = Sandbox::new();
    for (run, align) in [("none", "none"), ("dot", "dot"), ("control", "entropy")] {
        sandbox
            .train(run, &format!("--epochs 1 --align {align} --set optimizer.learning_rate=1e-30"));
    }
    sandbox.json("report none dot control --out three.html");
    browser.open(&sandbox.path("three.html"), 1200);
    let verdict = browser.text("#verdict");
    let headline = verdict.split("Not clearly").next().unwrap();
    assert!(headline.contains("dot") && !headline.contains("control"), "{verdict}");
}

#[test]
fn a_page_on_answers_and_a_grid_has_no_more_than_those() {
    let Some(browser) = Chromium::start() else { return };
    let sandbox = Sandbox::colours([8, 4, 0]);
    sandbox.train("run", "--preset scenes-vanilla --epochs 1");
    sandbox.json("report run --out page.html");
    browser.open(&sandbox.path("page.html"), 1200);
    let text =
        browser.evaluate("document.body.innerText").to_string() + &saved(&browser, "scores.csv");
    for word in ["rationale", "agreement", "evidence", "qa_r", "QA→R"] {
        assert!(!text.contains(word), "{word} is in {text}");
    }
    browser.click(".enlarge");
    browser.holds(
        "(svg => svg.querySelectorAll('.label').length == 9 && [...svg.querySelectorAll('.label')].every(label => {
            const [{x, y, width, height}, all] = [label.querySelector('rect').getBBox(), svg.viewBox.baseVal];
            const cell = (x, y) => 3 * Math.floor(3 * y / all.height) + Math.floor(3 * x / all.width);
            return [cell(x + 1, y + 1), cell(x + width - 1, y + height - 1)].every(own => own == label.textContent);
        }))(document.querySelector('dialog svg'))",
    );
}
