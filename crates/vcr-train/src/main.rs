//! The `vcr-train` command.

fn main() -> std::process::ExitCode {
    vcr_train::main()
}
