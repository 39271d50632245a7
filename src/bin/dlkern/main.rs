//! The `dlkern` command.

mod bench;
mod call;
mod devices;
mod doctor;
mod inspect;
mod probe;
mod report;
mod run;

use std::error::Error;
use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A mistake in the arguments that only a command can see. It ends the program with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

const VARIABLES: &str = "\
Environment:
  DLKERN_DEVICE         What the device `auto` is
  DLKERN_LIBRARY_PATH   Folders that are searched first for drivers and kernel libraries
  DLKERN_DISABLE        Fused ops, comma-separated, to run by the `composed` route
  DLKERN_ISA            Upper limit on the instruction set: scalar, avx2, avx512 or neon
  DLKERN_THREADS        CPU threads
  DLKERN_PROBE_TIMEOUT  Seconds that a driver or a library may take to load

Exit status: 0 for success, 1 for a reported error, 2 for wrong usage.";

/// Finds GPUs, checks kernel libraries, and runs and times tensor ops
#[derive(Parser)]
#[command(version, after_help = VARIABLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Say which GPUs there are or why none, and test the best device
    Doctor(doctor::Arguments),
    /// Say what a library is, and which kernels it has and lacks
    Inspect(inspect::Arguments),
    /// Run one op on the tensors of a safetensors file
    Run(run::Arguments),
    /// Time ops, beside the measured limits of this machine
    Bench(bench::Arguments),
    /// Be the child process that starts a driver
    #[command(hide = true)]
    Probe(devices::ProbeArguments),
}

fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Inspect(arguments) => inspect::run(&arguments),
        Command::Run(arguments) => run::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Probe(arguments) => devices::answer(&arguments),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    // With standard error closed, the status is all that can be said.
    let _ = writeln!(
        anstream::stderr(),
        "{} {error}",
        report::paint(report::BAD, "error:")
    );
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}
