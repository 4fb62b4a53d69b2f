//! A word of map memory that several CPUs, and the daemon, use at once.

use core::cell::UnsafeCell;

/// An aligned word with volatile loads and stores. `core`'s atomics lack `fetch_add` on BPF.
#[repr(transparent)]
#[derive(Default)]
pub struct Shared<T: Word>(UnsafeCell<T>);

/// The types that x86-64 loads and stores in one step.
pub trait Word: Copy {}
impl Word for u8 {}
impl Word for u32 {}
impl Word for u64 {}

// SAFETY: every access is one aligned load, store or locked add of a `Word`.
unsafe impl<T: Word> Sync for Shared<T> {}

impl<T: Word> Shared<T> {
    #[inline(always)]
    pub fn get(&self) -> T {
        // SAFETY: the pointer comes from a live, aligned cell.
        unsafe { self.0.get().read_volatile() }
    }

    #[inline(always)]
    pub fn set(&self, value: T) {
        // SAFETY: as in `get`.
        unsafe { self.0.get().write_volatile(value) }
    }
}

impl Shared<u64> {
    /// Adds atomically, and returns the value before.
    #[inline(always)]
    pub fn add(&self, amount: u64) -> u64 {
        #[cfg(target_arch = "bpf")]
        // SAFETY: as in `get`.
        unsafe {
            use core::intrinsics::{AtomicOrdering, atomic_xadd};
            atomic_xadd::<u64, u64, { AtomicOrdering::SeqCst }>(self.0.get(), amount)
        }
        #[cfg(not(target_arch = "bpf"))]
        // SAFETY: as in `get`.
        unsafe {
            use core::sync::atomic::{AtomicU64, Ordering};
            AtomicU64::from_ptr(self.0.get()).fetch_add(amount, Ordering::SeqCst)
        }
    }
}
