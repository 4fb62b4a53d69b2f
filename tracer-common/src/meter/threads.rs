//! Strategies by other threads, and by whole trees.

use super::{Host, Seat, Strategy, need};

/// A call while another thread is inside the same function.
pub struct Concurrent;

impl Strategy for Concurrent {
    const NEEDS: u32 = need::SCAN;

    #[inline(always)]
    fn observe(seat: &Seat<impl Host>) {
        if seat.turn.level.is_reentrant.get() == 0
            && let Some([threads_inside, ..]) = seat.of_function()
        {
            threads_inside.add(1);
            seat.hold();
        }
    }

    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        seat.of_function().is_none_or(|[threads_inside, ..]| threads_inside.get() > 1)
    }
}

/// While a matching call is being metered on any thread.
pub struct SameTime;

impl Strategy for SameTime {
    const NEEDS: u32 = need::COMMIT;

    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        seat.matches() || seat.link.state[0].get() != 0
    }

    #[inline(always)]
    fn commit(seat: &Seat<impl Host>) {
        if seat.matches() && seat.is_metered() {
            seat.link.state[0].add(1);
            seat.hold();
        }
    }
}

/// One root call in N, with its whole tree.
pub struct TracePoint;

impl Strategy for TracePoint {
    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        seat.mark_if(seat.is_root() && seat.link.state[0].add(1).is_multiple_of(seat.parameter::<0>()));
        seat.is_marked()
    }
}

/// A root call that gets one of K permits without waiting, with its whole tree.
pub struct TracePermit;

impl Strategy for TracePermit {
    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        let taken = &seat.link.state[0];
        // Looking first keeps threads that get none from crowding out one that would.
        if seat.is_root() && taken.get() < seat.parameter::<0>() {
            if taken.add(1) < seat.parameter::<0>() {
                seat.hold();
                seat.mark_if(true);
            } else {
                taken.add(u64::MAX);
            }
        }
        seat.is_marked()
    }
}

/// A call at random, and nothing below it.
pub struct SpotCheck;

impl Strategy for SpotCheck {
    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        if seat.is_below_mark() {
            return false;
        }
        seat.mark_if(seat.draw());
        seat.is_marked()
    }
}
