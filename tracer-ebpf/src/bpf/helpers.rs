//! Safe wrappers of the kernel's helpers.

use core::ffi::c_void;
use core::ptr;

use aya_ebpf::helpers::{bpf_probe_read_kernel, bpf_probe_read_user, generated};

/// The argument that the kernel passed to the running program.
pub type ProgramContext = *mut c_void;

macro_rules! argless_helpers {
    ($($name:ident = $helper:ident -> $result:ty;)*) => {$(
        #[inline(always)]
        pub fn $name() -> $result {
            // SAFETY: the helper takes no arguments.
            unsafe { generated::$helper() }
        }
    )*};
}

argless_helpers! {
    now = bpf_ktime_get_ns -> u64;
    random = bpf_get_prandom_u32 -> u32;
    cpu = bpf_get_smp_processor_id -> u32;
    current_task = bpf_get_current_task -> u64;
}

#[inline(always)]
pub fn cookie(program: ProgramContext) -> u64 {
    // SAFETY: the verifier checks that this is the program's context.
    unsafe { generated::bpf_get_attach_cookie(program) }
}

/// Zero if the address cannot be read.
#[inline(always)]
pub fn read_kernel<T: Default>(address: u64) -> T {
    let mut value = T::default();
    // SAFETY: the helper survives any address, and zeroes `value`, which is plain data, if it fails.
    unsafe {
        generated::bpf_probe_read_kernel(
            ptr::from_mut(&mut value).cast(),
            size_of::<T>() as u32,
            address as _,
        );
    }
    value
}

#[inline(always)]
pub fn try_read_kernel(address: u64) -> Option<u8> {
    // SAFETY: the helper survives any address.
    unsafe { bpf_probe_read_kernel(address as *const u8) }.ok()
}

#[inline(always)]
pub fn read_user(address: u64) -> Option<u64> {
    // SAFETY: the helper survives any address.
    unsafe { bpf_probe_read_user(address as *const u64) }.ok()
}

/// One round of a loop. A type, not a closure, so that its state is a plain pointer to the BPF stack.
pub trait Step<State> {
    /// Returns whether to go on.
    fn step(state: &State, round: u32) -> bool;
}

/// Runs up to `rounds` steps. The verifier checks the step once, not once a round.
#[inline(always)]
pub fn repeat<S: Step<State>, State>(rounds: u32, state: &State) {
    extern "C" fn callback<S: Step<State>, State>(round: u64, state: &State) -> u64 {
        u64::from(!S::step(state, round as u32))
    }
    // SAFETY: the callback has the signature that the helper expects, and only reads through `state`.
    unsafe {
        generated::bpf_loop(
            rounds,
            callback::<S, State> as *mut c_void,
            ptr::from_ref(state).cast_mut().cast(),
            0,
        );
    }
}
