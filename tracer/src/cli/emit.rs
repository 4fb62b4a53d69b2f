//! `--emit-def`

pub fn survivors(_rows: &[crate::analyze::Row]) -> anyhow::Result<()> {
    anyhow::bail!("not built yet")
}
