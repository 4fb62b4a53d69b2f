//! Pairs exits with entries. The daemon and the reader both turn their input into events through this.

use super::{Call, Context, End, Event, Exit, Function};

#[derive(Clone, Copy, Debug)]
pub(crate) struct OpenCall {
    /// An index into the table of functions.
    pub function: u32,
    pub start_ns: u64,
    /// The durations of the calls that it has made; `u64::MAX` if some are unknown.
    inner_ns: u64,
}

/// A context and its open calls.
#[derive(Debug, Default)]
pub(crate) struct Stack {
    pub context: Context,
    pub tid: u32,
    pub calls: Vec<OpenCall>,
}

impl Stack {
    #[inline]
    pub fn enter<'a>(&'a mut self, functions: &'a [Function], function: u32, start_ns: u64) -> Event<'a> {
        self.calls.push(OpenCall { function, start_ns, inner_ns: 0 });
        Event::Enter(self.call(functions, function, start_ns, self.calls.len() - 1))
    }

    pub fn reopen<'a>(
        &'a mut self,
        functions: &'a [Function],
        function: u32,
        start_ns: u64,
        now_ns: u64,
    ) -> Event<'a> {
        self.calls.push(OpenCall { function, start_ns, inner_ns: u64::MAX });
        Event::Open(self.call(functions, function, start_ns, self.calls.len() - 1), now_ns)
    }

    #[inline]
    pub fn point<'a>(&'a self, functions: &'a [Function], function: u32, time_ns: u64) -> Event<'a> {
        Event::Point(self.call(functions, function, time_ns, self.calls.len()))
    }

    /// Closes the innermost call, if there is one.
    #[inline]
    pub fn exit<'a>(
        &'a mut self,
        functions: &'a [Function],
        time_ns: u64,
        end: End,
        probe_ns: u64,
    ) -> Option<Event<'a>> {
        let open = self.calls.pop()?;
        // The probes' cost is an average, so a call is kept at least as long as the calls that it made.
        let known_inner_ns = if open.inner_ns == u64::MAX { 0 } else { open.inner_ns };
        let duration_ns = time_ns.saturating_sub(open.start_ns).saturating_sub(probe_ns).max(known_inner_ns);
        if let Some(caller) = self.calls.last_mut() {
            let seen_ns = if end.is_seen() { duration_ns } else { known_inner_ns };
            caller.inner_ns = caller.inner_ns.saturating_add(seen_ns);
        }
        let exit =
            Exit { time_ns, end, probe_ns, duration_ns, self_ns: duration_ns.saturating_sub(open.inner_ns) };
        Some(Event::Exit(self.call(functions, open.function, open.start_ns, self.calls.len()), exit))
    }

    #[inline]
    fn call<'a>(&'a self, functions: &'a [Function], function: u32, start_ns: u64, depth: usize) -> Call<'a> {
        let function = &functions[function as usize];
        Call {
            function,
            context: &self.context,
            tid: self.tid,
            start_ns,
            outer: &self.calls[..depth],
            functions,
        }
    }
}
