//! What the tests of StatsD, services and `top` need.

use anyhow::Result;

use crate::shell::Run;
use crate::test::Setting;

pub fn lint() -> Result<()> {
    Ok(())
}

pub fn test(setting: &Setting, filters: &[String]) -> Result<()> {
    setting.as_root("live", &[])?.args(filters).run()
}
