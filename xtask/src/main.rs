//! The project's chores: `cargo xtask --help` lists them.

#[allow(dead_code, reason = "tasks that use the rest are on their way")]
mod shell;

use anyhow::Result;
use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "dlkern's chores")]
struct Arguments {
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Print the folder in which tasks keep the tools that they install.
    ToolsDir,
}

fn main() -> Result<()> {
    match Arguments::parse().task {
        Task::ToolsDir => println!("{}", shell::tools_dir().display()),
    }
    Ok(())
}
