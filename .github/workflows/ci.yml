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
      - run: cargo test --locked --features cli
      - run: cargo run --locked --release --features cli -- doctor

  windows:
    name: Windows
    runs-on: windows-2025
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: cargo run --locked --features cli -- doctor
