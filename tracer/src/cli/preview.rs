//! `--meter` on the verbs that read.

use crate::model::Consumer;

#[derive(clap::Args)]
pub struct Preview {}

/// For one trace.
pub struct Chain;

impl Preview {
    pub fn chain(&self) -> anyhow::Result<Chain> {
        Ok(Chain)
    }
}

impl Chain {
    /// Passes on what the chain would have kept.
    pub fn before<'a>(&'a mut self, consumer: &'a mut impl Consumer) -> impl Consumer + 'a {
        |event: &crate::Event| consumer.event(event)
    }

    pub fn say_savings(&self) {}
}
