//! Loops that the verifier checks once, not once a round.

/// One round of a loop. A type, not a closure, so that its state is a plain pointer to the BPF stack.
pub trait Step<State> {
    /// Returns whether to go on.
    fn step(state: &State, round: u32) -> bool;
}

/// Runs up to `rounds` steps.
#[cfg(target_arch = "bpf")]
#[inline(always)]
pub fn repeat<S: Step<State>, State>(rounds: u32, state: &State) {
    const BPF_LOOP: usize = 181;
    extern "C" fn callback<S: Step<State>, State>(round: u64, state: &State) -> u64 {
        u64::from(!S::step(state, round as u32))
    }
    // SAFETY: a helper is called by its number. The callback has the signature that this one expects.
    unsafe {
        let bpf_loop: extern "C" fn(u32, extern "C" fn(u64, &State) -> u64, &State, u64) -> i64 =
            core::mem::transmute(BPF_LOOP);
        bpf_loop(rounds, callback::<S, State>, state, 0);
    }
}

/// Runs up to `rounds` steps.
#[cfg(not(target_arch = "bpf"))]
pub fn repeat<S: Step<State>, State>(rounds: u32, state: &State) {
    let _ = (0..rounds).all(|round| S::step(state, round));
}
