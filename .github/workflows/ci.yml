name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    # Ubuntu's Chromium is a snap, which cannot read the tests' scratch folders.
    container: rust:1.95-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          # `.ci/released-examples` reads the release.
          fetch-depth: 0
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: Swatinem/rust-cache@v2
      - run: .ci/run

  tutorial:
    runs-on: ubuntu-latest
    container: rust:1.95-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: Swatinem/rust-cache@v2
        with:
          cache-directories: ~/.cache/huggingface
      - run: cargo test --locked --release -p vcr-train --test suite -- --ignored tutorial
      - run: .ci/released-examples --run

  burn22:
    runs-on: ubuntu-latest
    container: rust:1.95-bookworm
    timeout-minutes: 30
    defaults:
      run:
        working-directory: crates/align-losses-burn22
    steps:
      - uses: actions/checkout@v7
      - uses: Swatinem/rust-cache@v2
        with:
          workspaces: crates/align-losses-burn22
      - run: rustup component add clippy
      - run: cargo clippy --locked --all-targets -- -D warnings
      - run: cargo test --locked

  oldest-rust:
    runs-on: ubuntu-latest
    # The workspace's `rust-version`.
    container: rust:1.92-bookworm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: Swatinem/rust-cache@v2
      - run: cargo check --locked --workspace --all-targets --features wgpu,cuda,vcr-models/fusion
