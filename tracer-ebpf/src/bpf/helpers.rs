//! Safe wrappers of the kernel's helpers.

use core::ffi::c_void;
use core::ptr;

use aya_ebpf::helpers::{bpf_probe_read_user, generated};

/// The argument that the kernel passed to the running program.
pub type ProgramContext = *mut c_void;

/// From what the kernel has passed to a program.
#[inline(always)]
pub fn program_of<T>(arguments: &T) -> ProgramContext {
    ptr::from_ref(arguments).cast_mut().cast()
}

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

/// Zeroes the bytes if the address cannot be read.
///
/// # Safety
/// `into` must have room for `size` bytes.
#[inline(always)]
pub unsafe fn copy_kernel(into: *mut u8, size: usize, address: u64) {
    // SAFETY: the helper survives any address.
    unsafe { generated::bpf_probe_read_kernel(into.cast(), size as u32, address as _) };
}

/// A copy by the helper turns a pointer into a number that the verifier lets us compute with.
#[inline(always)]
pub fn number_of<T>(pointer: *const T) -> u64 {
    read_kernel(ptr::from_ref(&pointer) as u64)
}

#[inline(always)]
pub fn read_user(address: u64) -> Option<u64> {
    // SAFETY: the helper survives any address.
    unsafe { bpf_probe_read_user(address as *const u64) }.ok()
}

/// The number, if it is at most `most`, in a form whose bound the verifier can see.
#[inline(always)]
pub fn bounded(number: u64, most: usize) -> Option<usize> {
    let mut number = number as usize;
    // SAFETY: it does nothing, but keeps the bounds check and the use on one register.
    unsafe { core::arch::asm!("/* {0} */", inout(reg) number, options(nomem, nostack, preserves_flags)) };
    (number <= most).then_some(number)
}

/// 1 or 0, without a branch for the verifier to follow.
#[inline(always)]
pub fn is_nonzero(number: u64) -> u64 {
    (number | core::hint::black_box(number.wrapping_neg())) >> 63
}

/// The word at `offset` in the `vm_area_struct` that holds an address of the current process. Zero if there is none,
/// or if another thread is changing the mappings.
#[inline(always)]
pub fn read_mapping(address: u64, offset: u64) -> u64 {
    extern "C" fn read(_task: u64, mapping: u64, word: &mut u64) -> u64 {
        // A copy by the helper turns the pointer into a number that the verifier lets us compute with.
        *word = read_kernel(read_kernel::<u64>(ptr::from_ref(&mapping) as u64).wrapping_add(*word));
        0
    }
    let mut word = offset;
    // SAFETY: the callback has the signature that the helper expects, and the word outlives the call.
    let error = unsafe {
        let task = generated::bpf_get_current_task_btf();
        generated::bpf_find_vma(task, address, read as *mut c_void, (&raw mut word).cast(), 0)
    };
    if error == 0 { word } else { 0 }
}

/// Where the mapping that holds an address begins, or 0 as for [`read_mapping`].
#[inline(always)]
pub fn start_of_mapping(address: u64) -> u64 {
    // `vm_start` is the first member of `vm_area_struct`.
    read_mapping(address, 0)
}
