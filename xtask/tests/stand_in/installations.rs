//! CUDA as pip and conda install it, and set-ups that are broken.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use crate::{LIBRARY, Machine, TRAIN};

const HEADERS: [&str; 3] = ["cuda_runtime.h", "crt/mma.h", "cuda/barrier"];

/// It has a card and no compiler, and a `python3` whose packages are in `site`.
fn without_compiler() -> Machine {
    let machine = Machine::with(&["cuda"]);
    let python = machine.path("python3");
    fs::write(&python, format!("#!/bin/sh\necho '{}'", machine.path("site").display())).unwrap();
    fs::set_permissions(python, fs::Permissions::from_mode(0o755)).unwrap();
    machine
}

fn add_file(path: &Path) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, "").unwrap();
}

fn add_compiler(folder: &Path, [major, minor]: [u32; 2]) {
    add_file(&folder.join(format!("libnvrtc-builtins.so.{major}.{minor}")));
    symlink(&*LIBRARY, folder.join(format!("libnvrtc.so.{major}"))).unwrap();
}

/// The variables that keep the host's own installations out of sight.
fn train(machine: &Machine, variables: &str) -> String {
    let path = machine.folder.path().display();
    format!(
        "PATH={path} CUDA_HOME=none CONDA_PREFIX=conda {variables} {TRAIN} --resume --set train.steps=1"
    )
}

#[test]
fn stand_in_finds_the_cuda_of_pip_and_of_conda() {
    let wheels =
        ["cuda_runtime", "cuda_nvcc", "cuda_cccl"].map(|name| format!("site/nvidia/{name}"));
    for (root, version, of_headers) in [
        ("site/nvidia/cu13", [13, 0], None),
        ("site/nvidia/cuda_nvrtc", [12, 8], Some(&wheels)),
        ("conda/targets/x86_64-linux", [12, 9], None),
    ] {
        let machine = without_compiler();
        add_compiler(&machine.path(root).join("lib"), version);
        for (at, header) in HEADERS.iter().enumerate() {
            add_file(
                &machine.path(of_headers.map_or(root, |own| &own[at])).join("include").join(header),
            );
        }
        let log = machine.ends_with(0, &train(&machine, ""));
        assert!(log.contains(&format!("{root}/lib\n")) && log.contains("device: CUDA"), "{log}");
        let toolkit =
            machine.path("vcr-train/cuda").read_dir().unwrap().next().unwrap().unwrap().path();
        assert!(HEADERS.iter().all(|header| toolkit.join("include").join(header).exists()));
    }
}

#[test]
fn stand_in_with_a_broken_set_up_fails_with_the_remedy_and_never_trains_on_the_cpu() {
    let machine = without_compiler();
    let fails = |variables, remedy| machine.fails(&train(&machine, variables), remedy);
    fails("", "`python3 -m pip install 'cuda-toolkit[nvrtc,cudart,crt,cccl]<13.1'`");
    fails("STANDIN_SM=70", "'cuda-toolkit[nvrtc,cudart,nvcc,cccl]<12.10'");
    fails("STANDIN_SM=120 STANDIN_DRIVER=12060", "this card needs 12.8");
    fails("STANDIN_INIT=803", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH");

    // As PyTorch leaves it: without `crt`, and of a version that must stay.
    add_compiler(&machine.path("site/nvidia/cu13/lib"), [13, 0]);
    add_file(&machine.path("site/nvidia/cu13/include/cuda_runtime.h"));
    fails("STANDIN_DRIVER=13020", "cccl]<13.1'");
    fails("STANDIN_DRIVER=12080", "cccl]<12.9'");
    assert!(!machine.path("run").exists());
}

#[test]
fn stand_in_whose_cards_are_hidden_is_passed_over() {
    let log =
        Machine::new().ends_with(0, &format!("STANDIN_INIT=100 CUDA_VISIBLE_DEVICES= {TRAIN}"));
    assert!(log.contains("passing over the cuda backend") && log.contains("device: CPU"), "{log}");
}
