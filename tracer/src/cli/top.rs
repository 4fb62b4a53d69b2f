//! `tracer top`

#[derive(clap::Args)]
pub struct Arguments {}

pub fn run(_: &Arguments) -> anyhow::Result<()> {
    anyhow::bail!("not built yet")
}
