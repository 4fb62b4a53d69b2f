//! The maps. The daemon sizes the per-function ones when it loads them.

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, PerfEventByteArray, RingBuf};
use tracer_common::context::{Context, ContextKey, MAX_CONTEXTS};
use tracer_common::filter::Listing;
use tracer_common::tables::{Function, MAX_PROCESSES, Settings};

#[map]
pub static SETTINGS: Array<Settings> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[map]
pub static FUNCTIONS: Array<Function> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[map]
pub static FILTERS: Array<Listing> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[map]
pub static CONTEXTS: HashMap<ContextKey, Context> =
    HashMap::with_max_entries(MAX_CONTEXTS, BPF_F_NO_PREALLOC);

/// What a new context is copied from: it is too large for the BPF stack.
#[map]
pub static BLANK_CONTEXT: Array<Context> = Array::with_max_entries(1, 0);

/// Process id, as the tracer sees it, to its `membership`.
#[map]
pub static PROCESSES: HashMap<u32, u32> = HashMap::with_max_entries(MAX_PROCESSES, BPF_F_NO_PREALLOC);

#[map]
pub static EVENTS: PerfEventByteArray = PerfEventByteArray::new(0);

/// Functions that have used up their credit.
#[map]
pub static ALARMS: RingBuf = RingBuf::with_byte_size(1 << 16, 0);
