//! `tracer completions`, and the man pages of the packages.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;

use super::Cli;

#[derive(clap::Args)]
pub struct Completions {
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct ManPages {
    directory: PathBuf,
}

pub fn completions(arguments: &Completions) -> Result<()> {
    // The generator panics if it cannot write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut Cli::command(), "tracer", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

pub fn man_pages(ManPages { directory }: &ManPages) -> Result<()> {
    clap_mangen::generate_to(Cli::command(), directory)
        .with_context(|| format!("cannot write to {}", directory.display()))
}
