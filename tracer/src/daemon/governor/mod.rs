//! The control law of `--overhead`. It is pure: readings go in, and modes come out.
//!
//! Probe time is money. The budget earns it as the traced processes use CPU, and shares it max-min fairly among
//! the functions' accounts, so a rare function's account is always full. What no account needs goes to a pool
//! for bursts. The kernel rings an alarm when an account runs dry. If the pool is dry too, the function is
//! thinned, or disarmed if its traps alone cost too much. It is armed again once it has saved up, and stays so
//! until it runs dry again: for a short window if it is still hot, and for good if it has cooled.

mod estimate;
#[cfg(test)]
mod tests;

use self::estimate::Estimate;
use crate::model::Mode;

/// An account holds the cost of this many calls, and starts full, on loan.
const FREE_CALLS: f64 = 104.0;
/// The pool holds the budget of this much CPU time, and starts full.
const POOL_SPAN_NS: f64 = 2e9;
/// Calibration sees warm caches, so only this much of the budget is spent.
const MARGIN: f64 = 0.8;
/// This much of the income repays loans, while there are any.
const REPAYMENT: f64 = 0.75;
/// Idle processes are taken to use this much of a core, so that throttled functions come back in the end.
const IDLE_LOAD: f64 = 0.01;
/// Income comes a tick at a time, and a thinned function must be able to last from one to the next.
const THINNED_ROOM_NS: f64 = 2e6;
const MAX_INTERVAL: u32 = 1024;

/// What a function's probes cost, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Prices {
    pub recorded_call: f64,
    pub unrecorded_call: f64,
    /// Arming it and disarming it again.
    pub window: f64,
}

/// A function's counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub calls: u64,
    pub spent_ns: u64,
}

pub struct Account {
    prices: Prices,
    is_kept: bool,
    credit: f64,
    /// What is left of the starting credit.
    unspent_loan: f64,
    seen: Reading,
    /// The time and the counters from which its present rate is measured.
    mark: (u64, Reading),
    pub mode: Mode,
    /// One in this many of the calls that the user asked for is recorded.
    pub interval: u32,
    estimate: Option<Estimate>,
    pub was_throttled: bool,
}

impl Account {
    /// The value of `spent_ns` at which the kernel should ring; 0 for never.
    pub fn alarm_ns(&self) -> u64 {
        let overdraft = if self.mode == Mode::Thinned { self.capacity() } else { 0.0 };
        if self.is_kept || self.mode == Mode::Disarmed {
            0
        } else {
            self.seen.spent_ns + (self.credit + overdraft).max(1.0) as u64
        }
    }

    /// The calls missed while it was disarmed, if it ever was.
    pub fn estimated_calls(&self) -> Option<u64> {
        self.estimate.as_ref().map(Estimate::calls)
    }

    fn capacity(&self) -> f64 {
        let extra = match self.mode {
            Mode::Disarmed => self.prices.window,
            Mode::Thinned => THINNED_ROOM_NS,
            _ => 0.0,
        };
        FREE_CALLS * self.prices.recorded_call + extra
    }

    fn set(&mut self, mode: Mode, interval: u32, now_ns: u64) {
        (self.mode, self.interval, self.mark) = (mode, interval, (now_ns, self.seen));
        self.was_throttled |= mode != Mode::Full;
    }
}

#[derive(Default)]
pub struct Governor {
    share: Option<f64>,
    pub accounts: Vec<Account>,
    pool: f64,
    debt: f64,
    /// The time, the CPU time and `spent_ns` at the last tick.
    ticked: (u64, u64, u64),
    /// How many cores the processes have kept busy of late.
    load: Option<f64>,
    /// How many accounts the last income could not fill.
    hungry: usize,
    /// By all functions.
    pub spent_ns: u64,
    /// By those that are never throttled.
    pub kept_spent_ns: u64,
}

impl Governor {
    pub fn new(now_ns: u64) -> Self {
        Self { ticked: (now_ns, 0, 0), ..Self::default() }
    }

    pub fn open_account(&mut self, prices: Prices, is_kept: bool, now_ns: u64) {
        let (credit, seen) = (FREE_CALLS * prices.recorded_call, Reading::default());
        let (mode, mark) = (Mode::Full, (now_ns, seen));
        self.accounts.push(Account {
            prices,
            is_kept,
            credit,
            unspent_loan: credit,
            seen,
            mark,
            mode,
            interval: 1,
            estimate: None,
            was_throttled: false,
        });
    }

    pub fn share(&self) -> Option<f64> {
        self.share
    }

    /// What the budget allows so far, with the pool's start, for this much CPU time.
    pub fn allowance_ns(&self, cpu_ns: u64) -> Option<f64> {
        self.share.map(|share| share * (cpu_ns as f64 + POOL_SPAN_NS))
    }

    pub fn is_throttling(&self) -> bool {
        self.hungry > 0 || self.accounts.iter().any(|account| account.mode != Mode::Full)
    }

    /// Starts afresh under a new budget, and returns the accounts whose mode changed.
    pub fn set_share(&mut self, share: Option<f64>, now_ns: u64) -> Vec<usize> {
        (self.share, self.pool, self.debt) = (share, share.unwrap_or(0.0) * POOL_SPAN_NS, 0.0);
        let changed = (0..self.accounts.len())
            .filter(|&index| share.is_none() && self.release(index, now_ns))
            .collect();
        self.accounts.iter_mut().for_each(|account| account.credit = account.credit.max(0.0));
        changed
    }

    /// Stops throttling a function. Returns whether it was.
    pub fn release(&mut self, index: usize, now_ns: u64) -> bool {
        let account = &mut self.accounts[index];
        let was_throttled = account.mode != Mode::Full;
        account.set(Mode::Full, 1, now_ns);
        was_throttled
    }

    /// Arming takes a while, and a window is measured from its end.
    pub fn window_opened(&mut self, index: usize, reading: Reading, now_ns: u64) {
        self.accounts[index].mark = (now_ns, reading);
    }

    /// The function was off for a time that the governor knows nothing about.
    pub fn mark_inexact(&mut self, index: usize) {
        self.accounts[index].estimate.get_or_insert_default();
        self.accounts[index].was_throttled = true;
    }

    /// Books a function's spending. Returns whether its mode changed.
    pub fn check(&mut self, index: usize, reading: Reading, now_ns: u64) -> bool {
        let account = &mut self.accounts[index];
        let cost_ns = reading.spent_ns - std::mem::replace(&mut account.seen, reading).spent_ns;
        self.spent_ns += cost_ns;
        self.kept_spent_ns += if account.is_kept { cost_ns } else { 0 };
        let Some(share) = self.share else { return false };
        let borrowed =
            if account.is_kept { cost_ns as f64 } else { account.unspent_loan.min(cost_ns as f64) };
        self.debt += borrowed;
        if account.is_kept {
            return false;
        }
        account.unspent_loan -= borrowed;
        account.credit -= cost_ns as f64;
        if account.mode == Mode::Disarmed
            || account.credit > if account.mode == Mode::Thinned { -account.capacity() } else { 0.0 }
        {
            return false;
        }
        // No one function may drain the pool at a stroke.
        let grant = (self.pool / 2.0).max(account.capacity() - account.credit).min(self.pool);
        self.pool -= grant;
        account.credit += grant;
        if account.credit > account.prices.recorded_call {
            return false;
        }

        let load = self.load.unwrap_or(1.0).max(IDLE_LOAD);
        let (calls, spent_ns) = (
            (reading.calls - account.mark.1.calls) as f64,
            (reading.spent_ns - account.mark.1.spent_ns) as f64,
        );
        let cpu_ns = ((now_ns - account.mark.0) as f64 * load).max(spent_ns);
        // Where the probes took nearly all of the time, what is left is mostly noise.
        let work_ns = (cpu_ns - spent_ns).max(cpu_ns * 0.02).max(1.0);
        let income_rate = share * MARGIN * if self.debt > 0.0 { 1.0 - REPAYMENT } else { 1.0 };
        let affordable_ns = income_rate / self.hungry.max(1) as f64 * work_ns / calls.max(1.0);
        let Prices { recorded_call, unrecorded_call, .. } = account.prices;
        // Hits that were no calls in scope cost the same at any interval.
        let floor_ns = unrecorded_call + (spent_ns / calls.max(1.0) - recorded_call).max(0.0);
        if account.mode == Mode::Full && floor_ns < affordable_ns {
            let interval = ((recorded_call - unrecorded_call) / (affordable_ns - floor_ns)).ceil() as u32;
            account.credit = account.credit.max(-account.capacity() / 2.0);
            account.set(Mode::Thinned, interval.clamp(2, MAX_INTERVAL), now_ns);
        } else {
            account.estimate.get_or_insert_default().end_window(calls, work_ns);
            account.credit -= account.prices.window;
            account.set(Mode::Disarmed, 1, now_ns);
        }
        self.hungry += 1;
        true
    }

    /// Books all spending and shares out the income. Returns the accounts whose mode or interval changed.
    pub fn tick(&mut self, now_ns: u64, cpu_ns: u64, read: impl Fn(usize) -> Reading) -> Vec<usize> {
        let mut changed = Vec::new();
        for index in 0..self.accounts.len() {
            let reading = read(index);
            if reading != self.accounts[index].seen && self.check(index, reading, now_ns) {
                changed.push(index);
            }
        }
        let (last_ns, last_cpu_ns, last_spent_ns) =
            std::mem::replace(&mut self.ticked, (now_ns, cpu_ns, self.spent_ns));
        let (wall_ns, used_ns) = ((now_ns - last_ns).max(1) as f64, (cpu_ns - last_cpu_ns) as f64);
        // CPU clocks move in steps of a few milliseconds, so the load is smoothed over about half a second.
        let weight = (wall_ns / 5e8).min(1.0);
        self.load = Some(self.load.unwrap_or(1.0) * (1.0 - weight) + used_ns / wall_ns * weight);
        let Some(share) = self.share else { return changed };
        let work_ns = used_ns - (self.spent_ns - last_spent_ns) as f64;
        self.pay(share * MARGIN * work_ns.max(wall_ns * IDLE_LOAD));
        self.pool = self.pool.min(share * POOL_SPAN_NS);

        let mut ready = Vec::new();
        for (index, account) in
            self.accounts.iter_mut().enumerate().filter(|(_, account)| account.mark.0 != now_ns)
        {
            let is_full = account.credit >= account.capacity() - 1.0;
            match account.mode {
                Mode::Disarmed => {
                    account.estimate.get_or_insert_default().miss(work_ns);
                    ready.extend(is_full.then_some((account.mark.0, index)));
                    continue;
                }
                Mode::Thinned if is_full => account.set(
                    if account.interval < 4 { Mode::Full } else { Mode::Thinned },
                    (account.interval / 2).max(1),
                    now_ns,
                ),
                Mode::Thinned
                    if account.credit < -account.capacity() / 2.0 && account.interval < MAX_INTERVAL =>
                {
                    account.set(Mode::Thinned, account.interval * 2, now_ns);
                }
                _ => {
                    account.mark = if is_full && account.credit <= account.capacity() {
                        (now_ns, account.seen)
                    } else {
                        account.mark
                    };
                    continue;
                }
            }
            changed.push(index);
        }
        // Windows that overlap slow each other and skew the estimates, so they open a few at a time, oldest first.
        ready.sort_unstable();
        for &(_, index) in ready.iter().take(1 + ready.len() / 16) {
            self.accounts[index].set(Mode::Full, 1, now_ns);
            changed.push(index);
        }
        changed
    }

    /// Fills the smallest needs first; the rest share equally what is left.
    fn pay(&mut self, mut income: f64) {
        let repayment = self.debt.min(income * REPAYMENT);
        self.debt -= repayment;
        income -= repayment;
        let need = |account: &Account| account.capacity() - account.credit;
        let mut needy: Vec<&mut Account> =
            self.accounts.iter_mut().filter(|account| need(account) > 0.0).collect();
        needy.sort_by(|one, other| need(one).total_cmp(&need(other)));
        self.hungry = 0;
        for (waiting, account) in (1..=needy.len()).rev().zip(needy) {
            let payment = need(account).min(income / waiting as f64);
            self.hungry += usize::from(payment < need(account));
            account.credit += payment;
            income -= payment;
        }
        self.pool += income;
    }
}
