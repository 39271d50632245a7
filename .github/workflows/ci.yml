name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.target }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: Linux x86-64 }
          - { runner: ubuntu-24.04-arm, target: Linux arm64 }
          - { runner: macos-15-intel, target: macOS x86-64 }
          - { runner: macos-15, target: macOS arm64 }
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: cargo test --locked --all-features
        env:
          # These runners lack PoCL and CUDA's headers, so the tests that need them may skip.
          CI: "false"
      - run: cargo run --locked --release --features cli -- doctor

  users:
    name: Features, minimum Rust and packaging
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal --component clippy && rustup default stable
      - run: cargo xtask layers
      - run: cargo xtask features
      - run: cargo xtask minimum-rust
      - run: cargo xtask package

  windows:
    name: Windows
    runs-on: windows-2025
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: cargo run --locked --features cli -- doctor
