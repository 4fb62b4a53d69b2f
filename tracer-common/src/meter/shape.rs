//! Strategies by the shape of the stack.

use super::{Cell, Host, Scope, Seat, Strategy, need};
use crate::id::FunctionId;

/// Only while a matching function is on the stack, itself included.
pub struct EntryPoint;

impl Strategy for EntryPoint {
    #[inline(always)]
    fn observe(seat: &Seat<impl Host>) {
        seat.mark_if(seat.matches());
    }

    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        seat.is_marked()
    }
}

/// Nothing below a matching call.
pub struct ExitPoint;

impl Strategy for ExitPoint {
    #[inline(always)]
    fn observe(seat: &Seat<impl Host>) {
        seat.mark_if(seat.matches());
    }

    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        !seat.is_below_mark()
    }
}

/// Depths from the first parameter to the second.
pub struct TraceDepth;

impl Strategy for TraceDepth {
    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        (seat.parameter::<0>()..=seat.parameter::<1>()).contains(&seat.turn.level.depth.get().into())
    }
}

/// A call whose tier differs from that of its nearest ancestor with one. With no patterns, components are the tiers.
pub struct TierPoint;

impl Strategy for TierPoint {
    #[inline(always)]
    fn observe(seat: &Seat<impl Host>) {
        let component = FunctionId(seat.turn.level.id.get()).component();
        let tier = if seat.parameter::<0>() == 0 { component + 1 } else { seat.tag() };
        if tier != 0 {
            seat.carried().set(tier);
        }
    }

    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        seat.carried().get() != seat.handed()
    }
}

/// Matching calls and their direct children.
pub struct CallPoint;

impl Strategy for CallPoint {
    #[inline(always)]
    fn observe(seat: &Seat<impl Host>) {
        seat.carried().set(seat.tag());
    }

    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        seat.is_marked() || seat.is_below_mark()
    }
}

/// Roots, and functions not yet seen to have a child.
pub struct Outline;

impl Strategy for Outline {
    #[inline(always)]
    fn observe(seat: &Seat<impl Host>) {
        if !seat.is_root()
            && let Some([has_child, ..]) = seat.of_caller()
        {
            has_child.set(1);
        }
    }

    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        seat.is_root() || seat.of_function().is_none_or(|[has_child, ..]| has_child.get() == 0)
    }
}

/// All but a call whose direct caller is metered and in the same package.
pub struct Kinline;

impl Strategy for Kinline {
    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        let (caller, level) = (seat.turn.caller, seat.turn.level);
        caller.is_metered.get() == 0
            || FunctionId(caller.id.get()).package() != FunctionId(level.id.get()).package()
    }
}

/// All but a call made directly by the same function.
pub struct NonRecursive;

impl Strategy for NonRecursive {
    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        seat.turn.level.caller.get() != seat.turn.level.function()
    }
}

/// All but a call whose function is already on the stack.
pub struct NonReentrant;

impl Strategy for NonReentrant {
    const NEEDS: u32 = need::SCAN;

    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        seat.turn.level.is_reentrant.get() == 0
    }
}

/// All but a call whose pair of caller and callee is already on the stack, and all below it.
pub struct TraceCycle;

impl Strategy for TraceCycle {
    const NEEDS: u32 = need::SCAN;

    #[inline(always)]
    fn observe(seat: &Seat<impl Host>) {
        seat.mark_if(seat.turn.level.is_cycle.get() != 0);
    }

    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        !seat.is_marked()
    }
}

/// Nothing below a function until it has fired as often as the parameter says.
pub struct Descent;

impl Strategy for Descent {
    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        seat.mark_if(seat.earlier_firings().is_some_and(|earlier| earlier + 1 < seat.parameter::<0>()));
        !seat.is_below_mark()
    }
}

/// A function once one call of it has ended on this thread.
pub struct Recur;

impl Strategy for Recur {
    const NEEDS: u32 = need::LEARN;

    #[inline(always)]
    fn vote(seat: &Seat<impl Host>) -> bool {
        on_this_thread(seat).is_none_or(|[has_ended, ..]| has_ended.get() != 0)
    }

    #[inline(always)]
    fn learn(seat: &Seat<impl Host>) {
        if let Some([has_ended, ..]) = on_this_thread(seat) {
            has_ended.set(1);
        }
    }
}

#[inline(always)]
fn on_this_thread<'a>(seat: &Seat<'a, impl Host>) -> Option<&'a Cell> {
    let subject = u64::from(seat.turn.trail.context.get()) << 32 | u64::from(seat.turn.level.function());
    seat.cell(Scope::ContextFunction, subject)
}
