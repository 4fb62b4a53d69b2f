//! The control law of `--overhead`. It is pure: counters and clocks go in, and grants come out.
//!
//! The budget earns probe time as the traced processes use CPU, and keeps one balance. It is spent in three ways:
//!
//! - **Recording.** Ten times a second, functions are ranked by the time that they explain for each unit of cost, and as
//!   many are kept on as the income pays for. That keeps the outer calls and sheds the leaves. Between two rankings, an
//!   alarm catches a function that spends much more than expected.
//! - **Waves.** Many functions are never armed at once. They wait, and a few are armed whenever the balance is positive.
//! - **Windows.** A function that has been shed is counted for a moment now and then. That gives the estimate of its
//!   calls, and shows when it has cooled. With money to spare, every other window records it.

mod account;
mod estimate;
mod ranking;

use std::time::Duration;

pub use self::account::Terms;
use self::account::{Account, Moment, Standing};
pub use self::estimate::Estimated;
use super::functions::Grant;
use crate::source::{Counters, Prices};

const MS: u64 = 1_000_000;
pub const SWEEP_INTERVAL_NS: u64 = 100 * MS;
/// Calibration sees warm caches, so only this much of the budget is spent.
const MARGIN: f64 = 0.75;
/// Processes that keep fewer cores busy than this get the budget of this many, or it would buy them nothing.
pub const FLOOR_LOAD: f64 = 0.5;
/// The balance holds at most the income of this long. A burst may overdraw it by half of that at the floor.
const SAVINGS_NS: f64 = 1e9;
/// The daemon's own CPU time, and the functions that are never throttled, each take at most this much of the income.
const MAX_DEDUCTION: f64 = 0.5;
/// And the taps at most this much of what is left.
const MAX_TAP_DEDUCTION: f64 = 0.8;
const WAVE_SIZE: usize = 32;
const WAVE_INTERVAL_NS: u64 = 2 * MS;
const WINDOW_INTERVAL_NS: u64 = 10 * MS;
/// The calls that functions may make before they are judged, of all of them together.
const TRIAL_CALLS: usize = 2048;

#[derive(Clone, Copy, Default)]
pub struct Clocks {
    pub now_ns: u64,
    /// The CPU time of the processes that hit the probes.
    pub traced_ns: u64,
    /// That of the daemon.
    pub own_ns: u64,
    /// What the taps have cost, and functions while they were off.
    pub taps_ns: u64,
}

#[derive(Default)]
pub struct Governor {
    share: Option<f64>,
    accounts: Vec<Account>,
    /// Those that are still to be armed, the next last.
    waiting: Vec<usize>,
    /// Those that are to get a window before the next sweep, the next last.
    due: Vec<usize>,
    /// Those that have a window open, or were armed since the last sweep.
    watched: Vec<usize>,
    balance_ns: f64,
    /// Probe time for each unit of wall time.
    income: f64,
    /// The cores that the processes' own work has kept busy of late.
    load: f64,
    paid_until_ns: u64,
    next_window_ns: u64,
    /// The clocks, the work, `spent_ns` and `kept_spent_ns` at the last sweep.
    swept: (Clocks, Moment, u64, u64),
    /// By all functions, and by the taps.
    pub spent_ns: u64,
    /// By those that are never throttled.
    kept_spent_ns: u64,
}

impl Governor {
    pub fn new(now_ns: u64) -> Self {
        let swept = (Clocks { now_ns, ..Clocks::default() }, Moment { time_ns: now_ns, work_ns: 0.0 }, 0, 0);
        Self { swept, paid_until_ns: now_ns, load: FLOOR_LOAD, ..Self::default() }
    }

    pub fn open_account(&mut self, terms: Terms) {
        self.accounts.push(Account::new(terms));
    }

    pub fn grant(&self, index: usize) -> Grant {
        match self.accounts[index].standing {
            Standing::Recording | Standing::Sampling => Grant::Full,
            Standing::Counting => Grant::Counting,
            Standing::Waiting | Standing::Shed => Grant::Disarmed,
        }
    }

    /// The value of the function's `spent_ns` at which the source should ring; 0 for never.
    pub fn alarm_ns(&self, index: usize) -> u64 {
        self.share.map_or(0, |_| self.accounts[index].alarm_ns)
    }

    /// Whether it is recorded only for the length of a window.
    pub fn is_sampling(&self, index: usize) -> bool {
        self.accounts[index].standing == Standing::Sampling
    }

    pub fn was_throttled(&self, index: usize) -> bool {
        self.accounts[index].was_throttled
    }

    pub fn throttled_count(&self) -> usize {
        self.accounts.iter().filter(|account| account.was_throttled).count()
    }

    pub fn waiting_count(&self) -> usize {
        self.waiting.len()
    }

    /// The calls that the function made while it was off, if it ever was.
    pub fn estimated(&self, index: usize, now_ns: u64) -> Option<Estimated> {
        self.accounts[index].estimated(self.moment(now_ns))
    }

    /// The share of the CPU time that may be spent, and the cores that this is a share of.
    pub fn budget(&self) -> Option<(f64, f64)> {
        self.share.map(|share| (share * MARGIN, self.load.max(FLOOR_LOAD)))
    }

    /// The traced processes' CPU time, less what the probes took.
    pub fn work_ns(&self, now_ns: u64) -> f64 {
        self.moment(now_ns).work_ns
    }

    /// The CPU time that an overhead is a share of: under a budget, no less than the floor's.
    pub fn basis_ns(&self, cpu_ns: u64, wall: Duration) -> f64 {
        (cpu_ns as f64).max(self.share.map_or(1.0, |_| FLOOR_LOAD * wall.as_nanos() as f64))
    }

    /// Whether the functions that are never throttled have cost more than the whole budget, on this basis.
    pub fn is_broken_by_kept(&self, basis_ns: f64) -> bool {
        self.share.is_some_and(|share| self.kept_spent_ns as f64 > share * (basis_ns + SAVINGS_NS))
    }

    /// How long the next step can wait. Sweeps come at their own pace.
    pub fn pause_ns(&self, now_ns: u64) -> u64 {
        let until_solvent_ns = (-self.balance_ns / self.income) as u64;
        match (self.waiting.is_empty(), self.due.is_empty()) {
            (true, true) => SWEEP_INTERVAL_NS,
            (true, false) => {
                until_solvent_ns.max(self.next_window_ns.saturating_sub(now_ns)).max(WAVE_INTERVAL_NS)
            }
            (false, _) => until_solvent_ns.max(WAVE_INTERVAL_NS),
        }
    }

    /// Starts afresh under a new budget, and returns the accounts whose grant changed.
    pub fn set_share(
        &mut self,
        share: Option<f64>,
        now_ns: u64,
        read: impl Fn(usize) -> Counters,
    ) -> Vec<usize> {
        if share == self.share {
            return Vec::new();
        }
        (0..self.accounts.len()).for_each(|index| self.book(index, read(index)));
        // What was spent under the old budget is not held against the new.
        (self.share, self.balance_ns, self.paid_until_ns) = (share, 0.0, now_ns);
        self.income = share.unwrap_or(0.0) * MARGIN * self.load.max(FLOOR_LOAD);
        self.accounts.iter_mut().for_each(Account::renew_alarm);
        let is_off = |index: &usize| share.is_none() && self.accounts[*index].standing != Standing::Recording;
        let released: Vec<usize> = (0..self.accounts.len()).filter(is_off).collect();
        released.iter().for_each(|&index| self.set(index, Standing::Recording, now_ns));
        self.forget_settled();
        released
    }

    /// Takes in the functions that the rules have turned on or off, or sample differently, each with whether it is on.
    pub fn select(&mut self, changes: &[(usize, bool)], now_ns: u64) {
        let newcomers = changes
            .iter()
            .filter(|&&(index, is_on)| {
                is_on && !self.accounts[index].is_wanted && self.accounts[index].terms.may_wait
            })
            .count();
        let is_crowd = self.share.is_some() && newcomers > 2 * WAVE_SIZE;
        for &(index, is_on) in changes {
            let account = &mut self.accounts[index];
            let was_on = std::mem::replace(&mut account.is_wanted, is_on);
            if is_on && !was_on && is_crowd && account.terms.may_wait {
                self.set(index, Standing::Waiting, now_ns);
                self.waiting.push(index);
            } else if is_on != was_on {
                self.set(index, Standing::Recording, now_ns);
            }
        }
        self.forget_settled();
        let outerness = |index: &usize| self.accounts[*index].terms.outerness;
        self.waiting.sort_by(|one, other| outerness(one).total_cmp(&outerness(other)));
        let wanted = self.accounts.iter().filter(|account| account.is_wanted).count();
        let trial_calls = (TRIAL_CALLS / wanted.max(1)).clamp(4, 128);
        self.accounts.iter_mut().for_each(|account| account.set_trial(trial_calls as f64));
    }

    /// The function was off for a time that the governor knows nothing about.
    pub fn mark_inexact(&mut self, index: usize) {
        (self.accounts[index].is_inexact, self.accounts[index].was_throttled) = (true, true);
    }

    /// The function leads to one that a trigger watches, or is called by it, so it is the last to be shed.
    pub fn mark_on_path(&mut self, index: usize) {
        self.accounts[index].is_on_path = true;
    }

    pub fn reprice(&mut self, index: usize, prices: Prices) {
        let account = &mut self.accounts[index];
        account.cost *= prices.recorded_call / account.terms.prices.recorded_call.max(1.0);
        account.terms.prices = prices;
    }

    /// Arming takes a while, and a window is measured from its end.
    pub fn armed(&mut self, index: usize, counters: Counters, now_ns: u64) {
        self.book(index, counters);
        self.accounts[index].begin_window(now_ns);
    }

    /// The function's alarm has rung. Returns whether its grant changed.
    pub fn ring(&mut self, index: usize, counters: Counters, now_ns: u64) -> bool {
        self.book(index, counters);
        self.pay(now_ns);
        let (account, spare_ns) = (&self.accounts[index], self.balance_ns + self.overdraft_ns());
        let Some(share) = self.share.filter(|_| (1..=counters.spent_ns).contains(&account.alarm_ns)) else {
            return false;
        };
        // One that has just had its wave is more likely hot than in a burst, and so is one that has been shed of late.
        // With money to spare, the latter gets the benefit of the doubt.
        let is_suspect = (account.sheds > 0 && !self.is_rich()) || account.is_fresh_from_wave(now_ns);
        let may_burst = spare_ns > 0.0 && (account.is_on_path || !is_suspect);
        let pays_its_way = account.duration_ns() * share >= account.terms.prices.recorded_call;
        if account.standing == Standing::Recording && (may_burst || pays_its_way) {
            self.accounts[index].extend_alarm(spare_ns / 2.0);
            return false;
        }
        self.shed(index, now_ns, true);
        true
    }

    /// Reads every function and the clocks, and ranks. Returns the accounts whose grant changed.
    pub fn sweep(&mut self, clocks: Clocks, read: impl Fn(usize) -> Counters) -> Vec<usize> {
        let now_ns = clocks.now_ns;
        (0..self.accounts.len()).for_each(|index| self.book(index, read(index)));
        self.pay(now_ns);
        let (last, before, spent_ns, kept_spent_ns) = self.swept;
        let (wall_ns, taps_ns) =
            ((now_ns - last.now_ns).max(1) as f64, clocks.taps_ns.saturating_sub(last.taps_ns));
        self.spent_ns += taps_ns;
        let work_ns =
            ((clocks.traced_ns - last.traced_ns) as f64 - (self.spent_ns - spent_ns) as f64).max(0.0);
        let now = Moment { time_ns: now_ns, work_ns: before.work_ns + work_ns };
        self.swept = (clocks, now, self.spent_ns, self.kept_spent_ns);
        // CPU clocks move in steps of a few milliseconds, so rates are smoothed over about half a second.
        let weight = (wall_ns / 5e8).min(1.0);
        self.load += (work_ns / wall_ns - self.load) * weight;
        let Some(share) = self.share else {
            self.accounts.iter_mut().for_each(|account| account.sweep(before, now, false));
            return Vec::new();
        };
        let earned_ns = share * MARGIN * work_ns;
        let net_ns =
            earned_ns - (clocks.own_ns.saturating_sub(last.own_ns) as f64).min(earned_ns * MAX_DEDUCTION);
        let income = (net_ns / wall_ns).max(share * MARGIN * FLOOR_LOAD);
        self.income +=
            (income - (taps_ns as f64 / wall_ns).min(income * MAX_TAP_DEDUCTION) - self.income) * weight;
        let kept_cost =
            ((self.kept_spent_ns - kept_spent_ns) as f64 / wall_ns).min(self.income * MAX_DEDUCTION);
        self.balance_ns -= kept_cost * wall_ns;
        self.accounts.iter_mut().for_each(|account| account.sweep(before, now, self.balance_ns > 0.0));

        let mut changed = self.close_overdue_windows(now_ns);
        let is_crowded = self.accounts.iter().any(|account| account.standing != Standing::Recording);
        let savings_ns = (self.balance_ns + if is_crowded { 0.0 } else { self.overdraft_ns() }).max(0.0);
        let means = ranking::Means { income: self.income, kept_cost, savings_ns, is_crowded };
        let (losers, winners) = ranking::rank(&self.accounts, &means);
        losers.iter().for_each(|&index| self.shed(index, now_ns, false));
        changed.extend(losers);
        if self.balance_ns > -self.overdraft_ns() {
            for index in winners.into_iter().take(WAVE_SIZE) {
                self.arm(index, Standing::Recording, now_ns);
                changed.push(index);
            }
        }
        let count = if self.waiting.is_empty() { SWEEP_INTERVAL_NS / WINDOW_INTERVAL_NS } else { 2 };
        self.due = ranking::due_for_windows(&self.accounts, now_ns, self.is_rich(), count as usize);
        // The low bits of the clock are noise, which keeps the windows out of step with the program.
        self.next_window_ns =
            now_ns + now_ns.wrapping_mul(0x9e37_79b9) % (SWEEP_INTERVAL_NS / (1 + self.due.len() as u64));
        changed
    }

    /// Opens a window or arms a wave, if there is money for it. Returns the accounts whose grant changed.
    pub fn step(&mut self, now_ns: u64, read: impl Fn(usize) -> Counters) -> Vec<usize> {
        self.watched.clone().into_iter().for_each(|index| self.book(index, read(index)));
        self.pay(now_ns);
        if self.balance_ns < 0.0 {
            return Vec::new();
        }
        if let Some(index) = self.due.pop_if(|_| now_ns >= self.next_window_ns) {
            let is_sample = self.is_rich() && self.accounts[index].windows % 2 == 1;
            self.arm(index, if is_sample { Standing::Sampling } else { Standing::Counting }, now_ns);
            self.next_window_ns = now_ns + WINDOW_INTERVAL_NS;
            return vec![index];
        }
        let wave = self.waiting.split_off(self.waiting.len().saturating_sub(WAVE_SIZE));
        wave.iter().for_each(|&index| self.arm(index, Standing::Recording, now_ns));
        wave
    }

    fn is_rich(&self) -> bool {
        self.balance_ns > self.income * SAVINGS_NS / 2.0
    }

    fn overdraft_ns(&self) -> f64 {
        self.share.unwrap_or(0.0) * MARGIN * FLOOR_LOAD * SAVINGS_NS / 2.0
    }

    fn moment(&self, time_ns: u64) -> Moment {
        let swept = self.swept.1;
        Moment { time_ns, work_ns: swept.work_ns + self.load * time_ns.saturating_sub(swept.time_ns) as f64 }
    }

    fn pay(&mut self, now_ns: u64) {
        let wall_ns = now_ns.saturating_sub(std::mem::replace(&mut self.paid_until_ns, now_ns)) as f64;
        self.balance_ns = (self.balance_ns + self.income * wall_ns).min(self.income * SAVINGS_NS);
    }

    fn book(&mut self, index: usize, counters: Counters) {
        let cost_ns = self.accounts[index].book(counters);
        self.spent_ns += cost_ns;
        if self.accounts[index].terms.is_kept {
            self.kept_spent_ns += cost_ns;
        } else {
            self.balance_ns -= cost_ns as f64;
        }
    }

    fn set(&mut self, index: usize, standing: Standing, now_ns: u64) {
        let now = self.moment(now_ns);
        self.accounts[index].set(standing, now, self.swept.1);
    }

    fn arm(&mut self, index: usize, standing: Standing, now_ns: u64) {
        // Placing a breakpoint interrupts only the threads that are running.
        self.balance_ns -= self.accounts[index].terms.prices.arming * self.load.min(1.0);
        self.set(index, standing, now_ns);
        self.watched.push(index);
    }

    fn shed(&mut self, index: usize, now_ns: u64, has_rung: bool) {
        self.accounts[index].take_stock(now_ns, self.load, has_rung);
        self.set(index, Standing::Shed, now_ns);
    }

    fn close_overdue_windows(&mut self, now_ns: u64) -> Vec<usize> {
        self.watched.sort_unstable();
        self.watched.dedup();
        self.watched.retain(|&index| self.accounts[index].has_window());
        let overdue: Vec<usize> =
            self.watched.extract_if(.., |index| self.accounts[*index].is_overdue(now_ns)).collect();
        overdue.iter().for_each(|&index| self.shed(index, now_ns, false));
        overdue
    }

    /// Takes those off the lists that are no longer waiting, or no longer shed.
    fn forget_settled(&mut self) {
        self.waiting.retain(|&index| self.accounts[index].standing == Standing::Waiting);
        self.due.retain(|&index| self.accounts[index].standing == Standing::Shed);
    }
}
