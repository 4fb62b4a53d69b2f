//! What is known of one process in scope: when to visit it, and since when its calls may have gone unseen.

use std::collections::HashSet;
use std::ops::Range;

use super::visit::Outcome;
use crate::source::Gap;

#[derive(Default)]
pub struct Member {
    pub has_rings: bool,
    /// Whatever it had mapped by then has been dealt with.
    pub visited_ns: u64,
    /// Since when it may have been making calls that no engine sees.
    pub missed_ns: Option<u64>,
    /// When a visit is due.
    pub due_ns: Option<u64>,
    pub ended_ns: Option<u64>,
    /// The functions that go by uprobe in it.
    pub fallen: HashSet<u32>,
    pub is_refused: bool,
    /// It has had probed code since its last visit, even if the next finds that unloaded.
    pub has_new_code: bool,
    /// Reports lag, so a visit may have patched code that came in this time, which no gap covers.
    pub unreported: Range<u64>,
}

impl Member {
    /// It mapped a probed file, or ran a new program, at that time.
    pub fn note_new_code(&mut self, time_ns: u64) {
        if !self.is_refused && (time_ns > self.visited_ns || self.unreported.contains(&time_ns)) {
            (self.missed_ns, self.due_ns, self.has_new_code) =
                (self.missed_ns.or(Some(time_ns)), Some(0), true);
        }
    }

    pub fn note_visit(&mut self, outcome: &Outcome, has_new_uprobes: bool) {
        let had_code = std::mem::take(&mut self.has_new_code) || !outcome.patched.is_empty();
        let is_late = has_new_uprobes || (had_code && !outcome.was_early);
        self.missed_ns = self.missed_ns.filter(|_| is_late);
        let is_covered = !is_late || self.missed_ns.is_some() || self.visited_ns == 0;
        let Range { start, end } = self.unreported;
        self.unreported = match is_covered {
            true => start..end.min(self.missed_ns.unwrap_or(end)),
            false => (if start < end { start } else { self.visited_ns })..outcome.time_ns,
        };
        (self.has_rings, self.visited_ns, self.due_ns) = (outcome.has_rings, outcome.time_ns, None);
    }

    pub fn take_gap(&mut self, pid: u32) -> Option<Gap> {
        self.missed_ns
            .take()
            .map(|since_ns| Gap::unarmed(since_ns, format!("process {pid} was not patched yet")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the start of the gap that the visit states.
    fn visit(member: &mut Member, time_ns: u64, patched: &[u32], was_early: bool) -> Option<u64> {
        member.note_visit(
            &Outcome { time_ns, patched: patched.into(), was_early, ..Outcome::default() },
            false,
        );
        member.take_gap(1).map(|gap| gap.since_ns)
    }

    #[test]
    fn a_library_that_has_gone_again_by_the_visit_leaves_a_gap() {
        let mut member = Member::default();
        assert_eq!(visit(&mut member, 10, &[], false), None);
        member.note_new_code(20);
        assert_eq!(visit(&mut member, 30, &[], false), Some(20));
    }

    #[test]
    fn code_that_is_patched_before_it_is_reported_leaves_one_gap_unless_it_had_not_run() {
        for (was_early, gap) in [(false, Some(20)), (true, None)] {
            let mut member = Member::default();
            visit(&mut member, 10, &[], false);
            assert_eq!(visit(&mut member, 30, &[1], was_early), None);
            assert_eq!(visit(&mut member, 35, &[1], false), None);
            member.note_new_code(20);
            assert_eq!(visit(&mut member, 40, &[1], false), gap);
            member.note_new_code(21);
            assert_eq!(visit(&mut member, 50, &[1], false), None);
        }
    }
}
