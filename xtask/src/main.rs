//! The project's chores: `cargo xtask --help` lists them.

mod cpu_library;
mod cross;
mod fuzz;
#[allow(dead_code, reason = "tasks that use the rest are on their way")]
mod shell;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "dlkern's chores")]
enum Task {
    /// Build kernels.
    Kernels {
        /// Build a kernel library for this device, and print its path.
        #[arg(long)]
        lib: Device,
        /// Leave this launcher out of the CPU library, to make a stale one. May be repeated.
        #[arg(long, value_name = "SYMBOL", requires = "lib")]
        omit: Vec<String>,
        /// Where to put the library [default: under target/kernels]
        #[arg(long, value_name = "FILE", requires = "lib")]
        out: Option<PathBuf>,
    },
    /// Write include/dlkern.h from the table of launchers.
    Header,
    /// Prove the other targets: Linux arm64, old x86-64, macOS, Windows, static executables.
    Cross {
        /// Run only these checks.
        checks: Vec<cross::Check>,
    },
    /// Fuzz the parsing of library files.
    Fuzz {
        #[arg(long, default_value_t = 600)]
        seconds: u32,
    },
    /// Time the loader beside libloading, libffi and cudarc.
    BenchLoader {
        /// Run only these parts.
        #[arg(value_parser = ["calls", "open", "build"])]
        parts: Vec<String>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Device {
    Cpu,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Kernels {
            lib: Device::Cpu,
            omit,
            out,
        } => cpu_library::build(&omit, out.as_deref()),
        Task::Header => cpu_library::write_header(),
        Task::Cross { checks } => cross::run_checks(&checks),
        Task::Fuzz { seconds } => fuzz::run_for(seconds),
        Task::BenchLoader { parts } => {
            shell::apt(&["libffi-dev"])?;
            let package = [
                "run",
                "--release",
                "--manifest-path=peers/loaders/Cargo.toml",
            ];
            shell::run(shell::cargo().args(package).args(parts))
        }
    }
}
