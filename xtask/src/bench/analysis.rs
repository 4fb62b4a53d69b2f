//! How fast `analyze`, `diff` and the views is.

pub fn rows(_: &super::rig::Rig) -> anyhow::Result<()> {
    Ok(())
}
