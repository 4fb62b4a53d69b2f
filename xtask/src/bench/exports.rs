//! How fast `export` is.

pub fn rows(_: &super::rig::Rig) -> anyhow::Result<()> {
    Ok(())
}
