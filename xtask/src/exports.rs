//! What the tests of `export` need.

use anyhow::Result;

use crate::test::Setting;

pub fn lint() -> Result<()> {
    Ok(())
}

pub fn test(setting: &Setting, filters: &[String]) -> Result<()> {
    crate::shell::Run::run(setting.as_root("exports", &[])?.args(filters))
}
