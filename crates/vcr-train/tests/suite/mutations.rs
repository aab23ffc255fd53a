//! Seeded damage to settings, studies and run folders: an error or the right
//! result, and never a panic. `vcr-data` does the same to datasets, stores and imports.

use burn_flex::Flex;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use vcr_train::{Run, Settings};

use crate::support::{PRESETS, Sandbox, seeded};

const ODD_VALUES: [&str; 10] =
    ["0", "-1", "1e400", "nan", "9223372036854775807", "\"\"", "[]", "true", "0.5", "null"];

/// Versions of a file that each differ from it in one place.
pub fn mutants(bytes: &[u8], count: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut rng = ChaCha8Rng::seed_from_u64(bytes.len() as u64);
    let mutant = move || {
        // A binary file's structure is at its start.
        let reach = if rng.random() { bytes.len() } else { bytes.len().min(4000) };
        let (mut mutant, at) = (bytes.to_vec(), rng.random_range(0..reach));
        let number = (at..bytes.len()).find(|&at| bytes[at].is_ascii_digit()).unwrap_or(at);
        match rng.random_range(0..6) {
            0 => mutant.truncate(at),
            1 => _ = mutant.drain(at..bytes.len().min(at + rng.random_range(1..20))),
            2 => mutant[number] = b'0' + rng.random_range(0..10),
            3 => _ = mutant.splice(number..=number, ODD_VALUES[rng.random_range(0..10)].bytes()),
            _ => mutant[at] ^= 1 << rng.random_range(0..8),
        }
        mutant
    };
    std::iter::repeat_with(mutant).filter(move |mutant| mutant != bytes).take(count)
}

#[test]
fn a_damaged_run_is_refused_or_scores_the_same() {
    for preset in &PRESETS[..2] {
        let (sandbox, device) = (Sandbox::trained(preset), Default::default());
        let _turn = seeded::<Flex>(&device);
        let source = Run::open(sandbox.path("run")).unwrap().source("val");
        let scores = || Run::open(sandbox.path("run"))?.load::<Flex>(&device)?.evaluate(&source);
        let expected = scores().unwrap();
        for file in ["best.safetensors", "config.toml", "inputs.json", "tokenizer.json"] {
            let (name, mut refused) = (format!("run/{file}"), 0);
            let whole = std::fs::read(sandbox.path(&name)).unwrap();
            for (index, mutant) in mutants(&whole, 120).enumerate() {
                sandbox.write(&name, mutant);
                match scores() {
                    Ok(found) => {
                        let gap = (found.agreement.unwrap() - expected.agreement.unwrap()).abs();
                        assert!(found.q_a == expected.q_a && gap < 1e-6, "{file}, mutant {index}");
                    }
                    Err(_) => refused += 1,
                }
            }
            assert!(refused > 30, "{file}: {refused}");
            sandbox.write(&name, whole);
        }
    }
}

#[test]
fn a_damaged_checkpoint_is_named_or_resumes_the_same() {
    let (sandbox, mut refused) = (Sandbox::trained(PRESETS[0]), 0);
    sandbox.train("whole", "--epochs 2");
    let latest = std::fs::read(sandbox.path("run/latest.safetensors")).unwrap();
    for mutant in mutants(&latest, 40) {
        sandbox.write("run/latest.safetensors", mutant);
        let output =
            sandbox.command("train --data data --out run --resume --epochs 2").output().unwrap();
        // A number's last digit may change and leave its value.
        if output.status.success() {
            assert!(
                sandbox.weights("run/latest.safetensors")
                    == sandbox.weights("whole/latest.safetensors")
            );
        } else {
            let log = String::from_utf8(output.stderr).unwrap();
            assert!(output.status.code() == Some(1) && log.contains("latest.safetensors"), "{log}");
            refused += 1;
        }
    }
    assert!(refused > 30, "{refused}");
}

#[test]
fn damaged_settings_are_refused_by_name_or_valid() {
    let sandbox = Sandbox::empty();
    let (path, mut valid) = (sandbox.path("settings.toml"), 0);
    for preset in ["paper-vanilla", "paper-villa", "vl-bert", "r2c"] {
        let text = toml::to_string(&Settings::preset(preset).unwrap()).unwrap();
        for mutant in mutants(text.as_bytes(), 60) {
            sandbox.write("settings.toml", mutant);
            match Settings::read(&path) {
                Err(error) => assert!(format!("{error:#}").contains("settings.toml")),
                Ok(settings) if settings.validate().is_ok() => {
                    sandbox.write("settings.toml", toml::to_string(&settings).unwrap());
                    assert_eq!(Settings::read(&path).unwrap(), settings);
                    valid += 1;
                }
                Ok(_) => (),
            }
        }
    }
    assert!((20..220).contains(&valid), "{valid}");
}

#[test]
fn a_damaged_study_file_is_refused_before_any_run() {
    let study =
        b"preset = \"scenes-vanilla\"\nseeds = [4, 7]\n[set]\ntrain.epochs = 4\n[[variants]]\n\
        name = \"one\"\nset = { align.similarity = \"none\" }\n[grid]\nalign.lambda = [0.1, 1.0]\n";
    let sandbox = Sandbox::empty();
    for mutant in mutants(study, 80) {
        sandbox.write("study.toml", mutant);
        // A study that is still valid gets as far as the dataset, which is absent.
        let log = sandbox.refuses("study study.toml --data absent --out out", &[]);
        assert!(log.contains(if log.contains("plan:") { "absent" } else { "study.toml" }), "{log}");
    }
}
