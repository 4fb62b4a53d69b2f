//! `STRATEGY[:key=value,...]`, and the table of strategies that `tracer help meter` shows.

use std::str::FromStr;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use tracer_common::meter::{Kind, MAX_LINKS};

use super::{Pattern, units};
use crate::text::{did_you_mean, integer};

const MAX_PATTERNS: usize = 255;
/// Shares are in these parts of 1.
const BASIS: f64 = 10_000.0;

pub struct Strategy {
    pub name: &'static str,
    kind: Kind,
    /// `key=default`, joined by commas. A default in capitals stands for none.
    pub parameters: &'static str,
    pub summary: &'static str,
}

macro_rules! strategies {
    ($($heading:literal { $($name:literal $kind:ident $parameters:literal $summary:literal)* })*) => {
        &[$(($heading, &[$(Strategy { name: $name, kind: Kind::$kind, parameters: $parameters, summary: $summary }),*])),*]
    };
}

#[rustfmt::skip]
pub const STRATEGIES: &[(&str, &[Strategy])] = strategies! {
    "By the shape of the stack" {
        "entry-point" EntryPoint "match=PATTERNS" "Only while a matching function is on the stack, itself included"
        "exit-point" ExitPoint "match=PATTERNS" "Nothing below a matching call"
        "trace-depth" TraceDepth "min=1,max=160" "Depths in range; the root is 1"
        "tier-point" TierPoint "tiers=PATTERNS" "A call in another tier than its nearest ancestor; by default tiers are components"
        "call-point" CallPoint "match=PATTERNS" "Matching calls and their direct children"
        "outline" Outline "" "Roots, and functions not yet seen to have a child"
        "kinline" Kinline "" "All but a call whose caller is metered and in the same package"
        "non-recursive" NonRecursive "" "All but a call made directly by the same function"
        "non-reentrant" NonReentrant "" "All but a call whose function is already on the stack"
        "trace-cycle" TraceCycle "" "All but a caller and callee pair that is already on the stack, and all below it"
        "descent" Descent "after=100" "Nothing below a function until it has fired that many times"
        "recur" Recur "" "A function once one call of it has ended on this thread"
    }
    "By other threads, and by whole trees" {
        "concurrent" Concurrent "" "A call while another thread is inside the same function"
        "same-time" SameTime "match=PATTERNS" "While a matching call is being metered on any thread"
        "trace-point" TracePoint "every=100" "One root call in N, with its whole tree"
        "trace-permit" TracePermit "permits=1" "A root call that gets a permit without waiting, with its whole tree"
        "spot-check" SpotCheck "chance=1%,seed=N" "A call at random, and nothing below it"
    }
    "By measured cost" {
        "hotspot" Hotspot "total=10us,self=2us" "Disables functions that are mostly below the thresholds; labels those above"
        "trace-path" TracePath "total=10us,self=2us" "The same for each call path"
        "auto-tune" AutoTune "target=TIME,step=1us,match=PATTERNS" "Raises those thresholds each second that the matching calls' mean is over target"
        "budget" Budget "percent=10,cost=TIME" "As many calls below a call as cost that share of its mean time"
        "inline" Inline "below=1us" "Skips a call if its least self time and its caller's are both below"
        "call-prune" CallPrune "below-share=1%" "Skips a callee that takes less than that share of its caller's time"
        "sprint" Sprint "threshold=10us,run=100,laps=3" "Disables a function after so many laps of `run` calls that are all below the threshold"
    }
    "Under outside control" {
        "dynamic" Dynamic "default=on" "By the flags of `tracer ctl meter on|off`"
        "interceptor" Dynamic "default=on" "By the flags that a --service sets as it sees calls begin and end"
    }
    "Simple voters" {
        "frequency" Frequency "every=100" "Firings 1, N+1, 2N+1, ... of each function"
        "random" Random "chance=1%,seed=N" "By chance"
        "interval" Interval "gap=1s" "When the function was last metered at least that long ago"
        "duty" Duty "on=100ms,period=1s" "During the first part of each period"
        "burst" Burst "calls=100,rest=1s" "N calls in a row, then rests for a time or a number of calls"
        "delay" Delay "time=TIME" "Once the collection is that old"
        "warmup" Warmup "calls=100" "After a function's first N firings"
        "initial" Initial "calls=100" "During a function's first N firings"
        "include" Include "match=PATTERNS" "Matching functions"
        "exclude" Exclude "match=PATTERNS" "Other functions"
        "checkpoint" Checkpoint "match=PATTERNS,mark=TEXT" "Once a matching function has fired, or that mark was set"
        "busy" ProcessGauge "above=SHARE,below=SHARE" "While the process's CPU share is in range; a whole core is 100%"
        "busy-thread" ThreadGauge "above=SHARE,below=SHARE" "While the thread's CPU share is in range"
        "high-memory" ProcessGauge "above=SIZE,below=SIZE" "While the process's resident size is in range"
    }
};

#[derive(Clone, Debug)]
pub struct MeterSpec {
    text: String,
    pub name: &'static str,
    pub kind: Kind,
    parameters: [u64; 3],
    has_seed: bool,
    patterns: Vec<Pattern>,
    /// That a `checkpoint` waits for.
    pub mark: Option<String>,
}

super::displayed_as_typed!(MeterSpec);

/// What was typed, or else the defaults.
struct Given<'a> {
    strategy: &'static Strategy,
    typed: Vec<(String, &'a str)>,
}

impl<'a> Given<'a> {
    fn new(strategy: &'static Strategy, list: &'a str) -> Result<Self> {
        let mut given = Self { strategy, typed: Vec::new() };
        let keys: Vec<&str> = given.defaults().map(|(key, _)| key).collect();
        let mut depth = 0;
        let is_separator = |c| {
            depth += i32::from(c == '{' || c == '[') - i32::from(c == '}' || c == ']');
            c == ',' && depth == 0
        };
        for (place, part) in
            list.split(is_separator).map(str::trim).filter(|part| !part.is_empty()).enumerate()
        {
            ensure!(!keys.is_empty(), "`{}` takes no parameters\n  write it alone", strategy.name);
            let (key, value) = match part.split_once('=') {
                Some((key, value)) => (key.trim().to_lowercase().replace('_', "-"), value.trim()),
                None if place == 0 => (keys[0].to_owned(), part),
                None => bail!(
                    "`{part}` has no `=`\n  write {}:{}; patterns are joined by `+`",
                    strategy.name,
                    strategy.parameters
                ),
            };
            ensure!(
                keys.contains(&key.as_str()),
                "`{}` has no parameter `{key}`\n  {}",
                strategy.name,
                did_you_mean(&key, keys.iter().copied())
            );
            ensure!(given.typed.iter().all(|(known, _)| *known != key), "`{key}` is given twice\n  keep one");
            given.typed.push((key, value));
        }
        Ok(given)
    }

    fn defaults(&self) -> impl Iterator<Item = (&'static str, &'static str)> + use<> {
        self.strategy.parameters.split(',').filter_map(|parameter| parameter.split_once('='))
    }

    fn text(&self, key: &str) -> Option<&'a str> {
        let default = || {
            self.defaults()
                .find(|(own, value)| *own == key && !value.starts_with(char::is_uppercase))
                .map(|(_, value)| value)
        };
        self.typed.iter().find(|(own, _)| own == key).map(|(_, value)| *value).or_else(default)
    }

    fn optional<T>(&self, key: &str, read: fn(&str) -> Result<T>) -> Result<Option<T>> {
        self.text(key)
            .map(|text| read(text).map_err(|error| anyhow!("bad `{key}={text}`: {error}")))
            .transpose()
    }

    fn get<T>(&self, key: &str, read: fn(&str) -> Result<T>) -> Result<T> {
        self.optional(key, read)?.with_context(|| self.lacks(&format!("`{key}`")))
    }

    fn lacks(&self, what: &str) -> String {
        format!("`{0}` needs {what}\n  write {0}:{1}", self.strategy.name, self.strategy.parameters)
    }
}

fn whole(text: &str) -> Result<u64> {
    integer(text).and_then(|number| number.try_into().ok()).context("write a whole number")
}

fn count(text: &str) -> Result<u64> {
    whole(text).ok().filter(|count| (1..=1 << 40).contains(count)).context("write a whole number from 1 up")
}

fn time(text: &str) -> Result<u64> {
    if text.trim_end_matches(char::is_alphabetic).trim() == "0" {
        return Ok(0);
    }
    ensure!(
        !text.ends_with(|c: char| c.is_ascii_digit()),
        "it has no unit\n  write {text}us, {text}ms or {text}s"
    );
    Ok(units::duration(text)?.as_nanos() as u64)
}

/// `10%`, `0.1` or `1/10`.
fn fraction(text: &str) -> Result<f64> {
    let number = |text: &str| text.trim().parse::<f64>().ok();
    let (above, below) = text
        .strip_suffix('%')
        .map(|percent| (percent, "100"))
        .or(text.split_once('/'))
        .unwrap_or((text, "1"));
    number(above)
        .zip(number(below))
        .map(|(above, below)| above / below)
        .filter(|share| share.is_finite() && *share >= 0.0)
        .context("write a share such as 10%, 0.1 or 1/10")
}

fn chance(text: &str) -> Result<u64> {
    let chance = fraction(text)?;
    ensure!(chance <= 1.0, "a chance is at most 1\n  write {}% or 1/{0}", text.trim_end_matches('%'));
    Ok((chance * (1u64 << 32) as f64) as u64)
}

/// A bare number from 1 up is a percentage.
fn share(text: &str) -> Result<u64> {
    let share = fraction(text)?;
    Ok((if share >= 1.0 && !text.contains(['%', '/']) { share / 100.0 } else { share } * BASIS).round()
        as u64)
}

fn percent(text: &str) -> Result<u64> {
    let share = share(&format!("{}%", text.trim_end_matches('%')))?;
    ensure!((1..=BASIS as u64).contains(&share), "write a percentage from 0.01 to 100");
    Ok(share)
}

fn switch(text: &str) -> Result<u64> {
    ["off", "on"]
        .iter()
        .position(|word| word.eq_ignore_ascii_case(text))
        .map(|place| place as u64)
        .context("write `on` or `off`")
}

fn patterns(text: &str) -> Result<Vec<Pattern>> {
    let patterns: Vec<Pattern> = text.split('+').map(str::parse).collect::<Result<_>>()?;
    ensure!(patterns.len() <= MAX_PATTERNS, "the limit is {MAX_PATTERNS} patterns");
    Ok(patterns)
}

impl FromStr for MeterSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = super::tidy(text)?;
        let (name, list) = text.split_once(':').unwrap_or((text, ""));
        let (name, all) =
            (name.trim().to_lowercase().replace('_', "-"), STRATEGIES.iter().flat_map(|(_, group)| *group));
        let Some(strategy) = all.clone().find(|strategy| strategy.name == name) else {
            bail!(
                "no strategy `{name}`\n  {}  `tracer help meter` lists them",
                did_you_mean(&name, all.map(|strategy| strategy.name))
            );
        };
        let (given, kind) = (Given::new(strategy, list)?, strategy.kind);
        let mark = given.text("mark").map(str::to_owned);
        let matched = given.optional(if kind == Kind::TierPoint { "tiers" } else { "match" }, patterns)?;
        let needs_match = strategy.parameters.contains("match=") && mark.is_none();
        ensure!(matched.is_some() || !needs_match, given.lacks("`match`"));
        let (patterns, seed) = (matched.unwrap_or_default(), given.optional("seed", whole)?);
        let range = |low: (&str, u64), high: (&str, u64)| {
            let shown = |key| format!("{key}={}", given.text(key).unwrap_or_default());
            ensure!(
                low.1 <= high.1,
                "{} and {} contradict each other\n  swap the two values, or change one",
                shown(low.0),
                shown(high.0)
            );
            Ok([low.1, high.1, 0])
        };
        let parameters = match kind {
            Kind::TraceDepth => range(("min", given.get("min", count)?), ("max", given.get("max", count)?))?,
            Kind::TierPoint => [patterns.len() as u64, 0, 0],
            Kind::Descent => [given.get("after", count)?, 0, 0],
            Kind::TracePoint | Kind::Frequency => [given.get("every", count)?, 0, 0],
            Kind::TracePermit => [given.get("permits", count)?, 0, 0],
            Kind::SpotCheck | Kind::Random => [given.get("chance", chance)?, seed.unwrap_or(0), 0],
            Kind::Hotspot | Kind::TracePath => [given.get("total", time)?, given.get("self", time)?, 0],
            Kind::AutoTune => [given.get("target", time)?, given.get("step", time)?, 0],
            Kind::Budget => [given.get("percent", percent)?, given.optional("cost", time)?.unwrap_or(0), 0],
            Kind::Inline => [given.get("below", time)?, 0, 0],
            Kind::CallPrune => [given.get("below-share", share)?.min(BASIS as u64), 0, 0],
            Kind::Sprint => {
                [given.get("threshold", time)?, given.get("run", count)?, given.get("laps", count)?]
            }
            Kind::Dynamic => [given.get("default", switch)?, 0, 0],
            Kind::Interval => [given.get("gap", time)?, 0, 0],
            Kind::Duty => range(("on", given.get("on", time)?), ("period", given.get("period", time)?))?,
            Kind::Burst => match given.get("rest", whole) {
                Ok(calls) => [given.get("calls", count)?, 0, calls.min(1 << 40)],
                Err(_) => [given.get("calls", count)?, given.get("rest", time)?, 0],
            },
            Kind::Delay => [given.get("time", time)?, 0, 0],
            Kind::Warmup | Kind::Initial => [given.get("calls", count)?, 0, 0],
            Kind::ProcessGauge | Kind::ThreadGauge => {
                let read = if strategy.name == "high-memory" { units::size } else { share };
                let (above, below) = (given.optional("above", read)?, given.optional("below", read)?);
                ensure!(above.or(below).is_some(), given.lacks("`above` or `below`"));
                range(
                    ("above", above.map_or(0, |above| above.saturating_add(1))),
                    ("below", below.map_or(u64::MAX, |below| below.saturating_sub(1))),
                )?
            }
            _ => [0; 3],
        };
        Ok(Self {
            text: text.to_owned(),
            name: strategy.name,
            kind,
            parameters,
            has_seed: seed.is_some(),
            patterns,
            mark,
        })
    }
}

impl MeterSpec {
    /// Refuses a chain that cannot work as a whole.
    pub fn check_chain(chain: &[Self]) -> Result<()> {
        ensure!(
            chain.len() <= MAX_LINKS,
            "a chain may hold at most {MAX_LINKS} strategies, and this has {}\n  leave some out",
            chain.len()
        );
        let has = |kinds: &[Kind]| chain.iter().any(|link| kinds.contains(&link.kind));
        ensure!(
            !has(&[Kind::AutoTune]) || has(&[Kind::Hotspot, Kind::TracePath]),
            "`auto-tune` raises the thresholds of `hotspot`, which is not in the chain\n  add --meter hotspot"
        );
        Ok(())
    }

    /// For [`tracer_common::meter::Chain::set`]. `seed` and `call_cost_ns` stand in for what was not typed.
    pub fn link(&self, seed: u64, call_cost_ns: u64) -> (Kind, [u64; 3]) {
        let [first, second, third] = self.parameters;
        let second = match self.kind {
            Kind::Random | Kind::SpotCheck if !self.has_seed => seed,
            Kind::Budget if second == 0 => call_cost_ns.max(1),
            _ => second,
        };
        (self.kind, [first, second, third])
    }

    /// One more than the place of the first pattern that the name matches; or 0.
    pub fn tag(&self, name: &str) -> u8 {
        self.patterns
            .iter()
            .position(|pattern| pattern.matches_or_names(name))
            .map_or(0, |place| place as u8 + 1)
    }

    pub fn patterns(&self) -> &[Pattern] {
        &self.patterns
    }

    pub fn can_disable(&self) -> bool {
        matches!(self.kind, Kind::Hotspot | Kind::TracePath | Kind::Sprint)
    }

    pub fn is_gauge(&self) -> bool {
        matches!(self.kind, Kind::ProcessGauge | Kind::ThreadGauge)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_spellings_work() {
        for (text, parameters) in [
            ("HotSpot", [10_000, 2000, 0]),
            (" hotspot : Self = 1 ms , total=0", [0, 1_000_000, 0]),
            ("trace_depth:max=3", [1, 3, 0]),
            ("frequency:1_000", [1000, 0, 0]),
            ("random:chance=1/4,seed=7", [1 << 30, 7, 0]),
            ("random:25%", [1 << 30, 0, 0]),
            ("burst:calls=2,rest=3", [2, 0, 3]),
            ("busy:above=50", [5001, u64::MAX, 0]),
            ("busy:below=0.5", [0, 4999, 0]),
            ("tier-point:tiers=a.{b,c}+d::E::*", [2, 0, 0]),
        ] {
            assert_eq!(text.parse::<MeterSpec>().unwrap().parameters, parameters, "{text}");
        }
    }

    #[test]
    fn mistakes_get_a_suggestion() {
        for (text, fix) in [
            ("hotspt", "did you mean `hotspot`?"),
            ("hotspot:totl=1ms", "did you mean `total`?"),
            ("hotspot:total=10", "write 10us"),
            ("trace-depth:min=5,max=2", "min=5 and max=2 contradict each other\n  swap"),
            ("duty:on=2s", "on=2s and period=1s contradict"),
            ("high-memory:above=2G,below=1G", "contradict"),
            ("entry-point", "write entry-point:match=PATTERNS"),
            ("random:chance=10", "write 10% or 1/10"),
            ("frequency:every=0", "from 1 up"),
            ("recur:often", "write it alone"),
        ] {
            let error = text.parse::<MeterSpec>().unwrap_err().to_string();
            assert!(error.contains(fix), "{text}: {error}");
        }
    }
}
