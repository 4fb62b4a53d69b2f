//! What the tests of `analyze`, `diff` and the views need.

use anyhow::Result;

use crate::test::Setting;

pub fn lint() -> Result<()> {
    Ok(())
}

pub fn test(setting: &Setting, filters: &[String]) -> Result<()> {
    crate::shell::Run::run(setting.as_root("analysis", &[])?.args(filters))
}
