//! `cargo xtask demo`

use std::process::Command;

use anyhow::Result;

use crate::build::build_binary;
use crate::shell::{Run, as_root, target_dir, workspace};

pub fn run() -> Result<()> {
    let (tracer, directory) = (build_binary()?, target_dir().join("demo"));
    std::fs::create_dir_all(&directory)?;
    Command::new("c++")
        .args(["-O1", "-fno-inline", "-g", "-pthread", "-o"])
        .arg(directory.join("shop"))
        .arg(workspace().join("xtask/demo/shop.cc"))
        .run()?;
    eprintln!(
        "\n$ cd {}\n$ sudo tracer --probe './shop:*' --filter gui --filter net --filter db -- ./shop",
        directory.display()
    );
    as_root(&tracer)
        .args("--probe ./shop:* --filter gui --filter net --filter db -- ./shop".split(' '))
        .current_dir(&directory)
        .run()?;
    eprintln!("\n$ tracer report");
    Command::new(&tracer).arg("report").current_dir(&directory).run()?;
    eprintln!(
        "\nOne query in 25 is slow, and a few connections throw. To see them: {} print {}",
        tracer.display(),
        directory.join("tracer.data").display()
    );
    Ok(())
}
