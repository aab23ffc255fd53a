//! Runs `docs/tutorial.md` as it is written.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Sandbox, ended_with};

/// The language and the text of each fenced block.
fn blocks(page: &str) -> Vec<(&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap()).collect()
}

/// A line without its numbers, which differ between processors, and without the spacing of the
/// tables that hold them. Then the numbers.
fn words_and_numbers(line: &str) -> (String, Vec<f64>) {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let words =
        line.chars().filter(|&c| !is_numeric(c) && !c.is_whitespace() && !"+-−".contains(c));
    let numbers =
        line.split(|c| !is_numeric(c)).filter_map(|text| text.trim_matches('.').parse().ok());
    (words.collect(), numbers.collect())
}

/// Scores are percentages, and another processor moves them by a few points.
fn is_like(printed: &str, shown: &str) -> bool {
    let [(words, numbers), (expected_words, expected)] = [printed, shown].map(words_and_numbers);
    let is_near = |(found, expected): (&f64, &f64)| (found - expected).abs() <= 10.0;
    words == expected_words
        && numbers.len() == expected.len()
        && numbers.iter().zip(&expected).all(is_near)
}

/// `VCR_TRAIN` names an installed program to use in place of this build.
#[test]
#[ignore = "downloads 2 GB, and takes minutes"]
fn the_tutorial_prints_what_it_says() {
    let (sandbox, root) = (Sandbox::empty(), Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
    sandbox.copy_in(&root.join("data"), "data");
    let program = std::env::var_os("VCR_TRAIN").unwrap_or(env!("CARGO_BIN_EXE_vcr-train").into());
    let mut folders = vec![PathBuf::from(program).parent().unwrap().to_owned()];
    folders.extend(std::env::split_paths(&std::env::var_os("PATH").unwrap()));
    let path = std::env::join_paths(folders).unwrap();

    let page = std::fs::read_to_string(root.join("docs/tutorial.md")).unwrap();
    let (mut printed, mut compared) = (String::new(), 0);
    for (language, text) in blocks(&page) {
        if language == "sh" {
            let mut shell = Command::new("sh");
            shell.args(["-ec", text]).current_dir(sandbox.path("")).env("PATH", &path);
            printed = String::from_utf8(ended_with(0, &mut shell).stdout).unwrap();
            println!("{text}\n{printed}");
        } else if language == "text" {
            for line in text.lines().filter(|&line| line != "…") {
                let is_printed = printed.lines().any(|printed| is_like(printed, line));
                assert!(is_printed, "`{line}` is not in:\n{printed}");
            }
            compared += 1;
        }
    }
    assert!(compared >= 5);
}
