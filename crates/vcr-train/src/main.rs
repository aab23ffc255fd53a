//! The `vcr-train` command.

#[global_allocator]
static ALLOCATOR: vcr_train::Allocator = vcr_train::Allocator;

fn main() -> std::process::ExitCode {
    vcr_train::main()
}
