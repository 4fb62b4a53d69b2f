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
    /// From the last visit to its former program until that was replaced. No visit has seen code that came in this time.
    pub replaced: Range<u64>,
    /// It has had such code since its last visit.
    pub has_replaced_code: bool,
}

impl Member {
    /// It mapped a probed file, or ran a new program, at that time.
    pub fn note_new_code(&mut self, time_ns: u64) {
        let is_replaced = self.replaced.contains(&time_ns);
        if !self.is_refused
            && (is_replaced || time_ns > self.visited_ns || self.unreported.contains(&time_ns))
        {
            (self.missed_ns, self.due_ns, self.has_new_code) =
                (self.missed_ns.or(Some(time_ns)), Some(0), true);
            self.has_replaced_code |= is_replaced;
        }
    }

    /// Its `exec` let go of the old program at that time. This report can come before or after that of the new one.
    pub fn note_replacing(&mut self, time_ns: u64) {
        self.replaced.end = self.replaced.end.max(time_ns);
    }

    /// It ran a new program at that time, which is after the last visit.
    pub fn note_exec(&mut self, time_ns: u64) {
        let missed_ns = *self.missed_ns.get_or_insert(time_ns);
        let is_of_new_program = (self.visited_ns + 1..=missed_ns).contains(&self.replaced.end);
        self.has_replaced_code |= self.has_new_code && !is_of_new_program;
        (self.has_rings, self.replaced.start) = (false, self.visited_ns);
    }

    pub fn note_visit(&mut self, outcome: &Outcome, has_new_uprobes: bool) {
        let had_code = std::mem::take(&mut self.has_new_code) || !outcome.patched.is_empty();
        let is_late = std::mem::take(&mut self.has_replaced_code)
            || has_new_uprobes
            || (had_code && !outcome.was_early);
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

    /// The old program may map probed code at 20. It is replaced at 30, and the new one, which is probed too, is mapped
    /// at 31, runs at 32, and is visited before its first instruction. Any number of the reports precede the notice.
    #[test]
    fn code_that_an_exec_has_replaced_leaves_a_gap_whenever_it_is_reported() {
        for (reports, gap) in [(&[20, 30, 31][..], Some(20)), (&[30, 31], None)] {
            for (before, after) in (0..=reports.len()).map(|count| reports.split_at(count)) {
                let report = |member: &mut Member, times_ns: &[u64]| {
                    times_ns.iter().filter(|&&time_ns| time_ns == 30).for_each(|_| member.note_replacing(30));
                    times_ns
                        .iter()
                        .filter(|&&time_ns| time_ns != 30)
                        .for_each(|&own| member.note_new_code(own));
                };
                let mut member = Member::default();
                visit(&mut member, 10, &[], false);
                report(&mut member, before);
                member.note_exec(32);
                let first = visit(&mut member, 40, &[1], true);
                report(&mut member, after);
                let gaps = [first, visit(&mut member, 50, &[1], false)];
                assert_eq!(
                    Vec::from_iter(gaps.into_iter().flatten()),
                    gap.as_slice(),
                    "{before:?} {after:?}"
                );
            }
        }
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
