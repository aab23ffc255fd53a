//! A file is replaced whole or not at all, and nothing is left beside it for good.

use std::fs;
use std::io::ErrorKind;

use vcr_data::files::{remove_partial, write_atomically};

use crate::support::{assert_refused, names_in};

#[test]
fn a_full_disk_leaves_the_earlier_file_whole() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights");
    write_atomically(&path, |file| file.write_all(b"earlier")).unwrap();
    let outcome = write_atomically(&path, |file| {
        file.write_all(&[1; 100_000])?;
        Err(ErrorKind::StorageFull.into())
    });
    assert_refused(outcome, &["weights", "no storage space"]);
    assert_eq!(fs::read(&path).unwrap(), b"earlier");
    assert_eq!(names_in(folder.path()), ["weights"]);
}

#[test]
fn the_next_attempt_clears_what_a_killed_one_left() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut partial) = (folder.path().join("weights"), String::new());
    write_atomically(&path, |_| {
        partial = names_in(folder.path()).remove(0);
        Ok(())
    })
    .unwrap();
    // A kill leaves the file, and no lock on it.
    for name in [&partial, ".partial-download"] {
        fs::write(folder.path().join(name), "half").unwrap();
    }
    write_atomically(&path, |file| file.write_all(b"whole")).unwrap();
    assert_eq!(names_in(folder.path()), [".partial-download", "weights"]);

    remove_partial(folder.path()).unwrap();
    assert_eq!(names_in(folder.path()), ["weights"]);
}

#[test]
fn a_file_that_is_being_written_is_spared() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights");
    write_atomically(&path, |file| {
        remove_partial(folder.path()).unwrap();
        write_atomically(&path, |file| file.write_all(b"first to finish")).unwrap();
        file.write_all(b"last to finish")
    })
    .unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"last to finish");
}

#[cfg(unix)]
#[test]
fn a_pipe_is_not_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&path).status().unwrap().success());
    assert_refused(write_atomically(&path, |_| Ok(())), &["pipe", "not a regular file"]);
}
