//! Finds out what this kernel can do, by trying. The only probes that it places are on the tracer's own code.

use anyhow::Result;

use super::{Attach, Guardian, Kernel};

/// Costs are nanoseconds.
pub struct Trial {
    pub attach: Attach,
    pub call_cost_ns: u64,
    pub stepped_cost_ns: u64,
    /// The programs that capture values and meter.
    pub rich: Result<()>,
    pub fentry: Result<()>,
}

impl Trial {
    pub fn run(guardian: Guardian, ring_size: usize) -> Result<Self> {
        // The programs refer to the alarms by descriptor, so those must stay open.
        let (mut kernel, mut rings, _alarms) = Kernel::load(guardian, 1, ring_size)?;
        drop(kernel.calibrate(Attach::Auto, &mut rings)?);
        Ok(Self {
            attach: kernel.attach,
            call_cost_ns: kernel.call_cost_ns(),
            stepped_cost_ns: kernel.tables.settings().costs.stepped.get().into(),
            fentry: kernel.load_fentry(None, "vfs_read", false).map(drop),
            rich: kernel.enrich(),
        })
    }
}
