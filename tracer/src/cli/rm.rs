//! `tracer rm`

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::store::{Directory, remove_snapshots};
use crate::text::{counted, say};

#[derive(clap::Args)]
pub struct Arguments {
    /// The directories of the traces; their snapshots go too
    #[arg(value_name = "TRACE", required = true)]
    traces: Vec<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    for path in &arguments.traces {
        let directory = Directory::open(path)?;
        directory.lock()?;
        let (files, snapshots) = (directory.remove_trace()?, remove_snapshots(&directory)?);
        ensure!(
            files + snapshots > 0,
            "no trace in {}\n  name the directory that `tracer record -o` wrote",
            path.display()
        );
        let kept = if std::fs::remove_dir(path).is_ok() {
            ""
        } else {
            "; the directory stays, with what else is in it"
        };
        say(format!(
            "removed {} and {} from {}{kept}",
            counted(files, "file"),
            counted(snapshots, "snapshot"),
            path.display()
        ));
    }
    Ok(())
}
