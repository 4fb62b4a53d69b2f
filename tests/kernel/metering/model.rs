//! A plain model of the strategies that depend only on the order of calls, written from their table.

use std::collections::{HashMap, HashSet};

/// The components and packages of the functions A to E.
const HOMES: [(&str, &str); 5] =
    [("web", "page"), ("web", "page"), ("web", "form"), ("db", "table"), ("db", "table")];

#[derive(Clone, Copy, Debug)]
pub enum Rule {
    EntryPoint(char),
    ExitPoint(char),
    TraceDepth(usize, usize),
    TierPoint,
    Tiers(char, char),
    CallPoint(char),
    Outline,
    Kinline,
    NonRecursive,
    NonReentrant,
    TraceCycle,
    Descent(u64),
    Recur,
    TracePoint(u64),
    Frequency(u64),
    Burst(u64, u64),
    Warmup(u64),
    Initial(u64),
    Include(char),
    Exclude(char),
    Checkpoint(char),
}

impl Rule {
    pub fn text(self) -> String {
        match self {
            Self::EntryPoint(name) => format!("entry-point:match=*.*.{name}"),
            Self::ExitPoint(name) => format!("exit-point:match=*.*.{name}"),
            Self::TraceDepth(min, max) => format!("trace-depth:min={min},max={max}"),
            Self::TierPoint => "tier-point".to_owned(),
            Self::Tiers(one, other) => format!("tier-point:tiers=*.*.{one}+*.*.{other}"),
            Self::CallPoint(name) => format!("call-point:match=*.*.{name}"),
            Self::Outline => "outline".to_owned(),
            Self::Kinline => "kinline".to_owned(),
            Self::NonRecursive => "non-recursive".to_owned(),
            Self::NonReentrant => "non-reentrant".to_owned(),
            Self::TraceCycle => "trace-cycle".to_owned(),
            Self::Descent(after) => format!("descent:after={after}"),
            Self::Recur => "recur".to_owned(),
            Self::TracePoint(every) => format!("trace-point:every={every}"),
            Self::Frequency(every) => format!("frequency:every={every}"),
            Self::Burst(calls, rest) => format!("burst:calls={calls},rest={rest}"),
            Self::Warmup(calls) => format!("warmup:calls={calls}"),
            Self::Initial(calls) => format!("initial:calls={calls}"),
            Self::Include(name) => format!("include:match=*.*.{name}"),
            Self::Exclude(name) => format!("exclude:match=*.*.{name}"),
            Self::Checkpoint(name) => format!("checkpoint:match=*.*.{name}"),
        }
    }
}

#[derive(Default)]
struct Open {
    name: char,
    is_metered: bool,
    /// The links that it reached; and of those, the ones that chose it or that it holds back.
    reached: usize,
    marked: HashSet<usize>,
}

#[derive(Default)]
struct Model {
    stack: Vec<Open>,
    /// By link and function, or `*` for all.
    counts: HashMap<(usize, char), u64>,
    ended: HashSet<(usize, char)>,
    fired: HashSet<char>,
    parents: HashSet<char>,
}

impl Model {
    fn count(&mut self, link: usize, name: char) -> u64 {
        *self.counts.entry((link, name)).and_modify(|count| *count += 1).or_insert(1)
    }

    fn vote(&mut self, link: usize, rule: Rule, call: &mut Open) -> bool {
        let (name, callers) = (call.name, self.stack.iter().map(|open| open.name).collect::<Vec<_>>());
        let (path, home) = ([&callers[..], &[name]].concat(), |name| HOMES[name as usize - 'A' as usize]);
        let is_below_mark = self.stack.iter().any(|open| open.marked.contains(&link));
        match rule {
            Rule::EntryPoint(entry) => path.contains(&entry),
            Rule::ExitPoint(exit) => !callers.contains(&exit),
            Rule::TraceDepth(min, max) => (min..=max).contains(&path.len()),
            Rule::TierPoint => callers.last().is_none_or(|&caller| home(caller).0 != home(name).0),
            Rule::Tiers(one, other) => {
                [one, other].contains(&name)
                    && callers.iter().rfind(|caller| [one, other].contains(caller)) != Some(&name)
            }
            Rule::CallPoint(point) => name == point || callers.last() == Some(&point),
            Rule::Outline => callers.is_empty() || !self.parents.contains(&name),
            Rule::Kinline => {
                !self.stack.last().is_some_and(|caller| caller.is_metered && home(caller.name) == home(name))
            }
            Rule::NonRecursive => callers.last() != Some(&name),
            Rule::NonReentrant => !callers.contains(&name),
            Rule::TraceCycle => path.windows(2).collect::<HashSet<_>>().len() == callers.len(),
            Rule::Descent(after) => {
                call.marked.extend((self.count(link, name) < after).then_some(link));
                !is_below_mark
            }
            Rule::Recur => self.ended.contains(&(link, name)),
            Rule::TracePoint(every) => {
                call.marked
                    .extend((callers.is_empty() && self.count(link, '*') % every == 1).then_some(link));
                is_below_mark || call.marked.contains(&link)
            }
            Rule::Frequency(every) => self.count(link, name) % every == 1,
            Rule::Burst(calls, rest) => (self.count(link, '*') - 1) % (calls + rest) < calls,
            Rule::Warmup(calls) => self.count(link, name) > calls,
            Rule::Initial(calls) => self.count(link, name) <= calls,
            Rule::Include(wanted) => name == wanted,
            Rule::Exclude(unwanted) => name != unwanted,
            Rule::Checkpoint(awaited) => self.fired.contains(&awaited),
        }
    }
}

/// What is kept of trees in which every call has its parentheses.
pub fn metered(chain: &[Rule], trees: &str) -> String {
    let (mut model, mut kept) = (Model::default(), String::new());
    for step in trees.chars().filter(|&step| step != '(') {
        if step == ')' {
            let call = model.stack.pop().unwrap();
            model.ended.extend((0..call.reached).map(|link| (link, call.name)));
            kept += if call.is_metered { ")" } else { "" };
            continue;
        }
        model.fired.insert(step);
        model.parents.extend(model.stack.last().map(|caller| caller.name));
        let mut call = Open { name: step, ..Open::default() };
        call.is_metered = chain.iter().enumerate().all(|(link, &rule)| {
            call.reached = link + 1;
            model.vote(link, rule, &mut call)
        });
        kept.extend(call.is_metered.then(|| format!("{step}(")));
        model.stack.push(call);
    }
    kept
}
