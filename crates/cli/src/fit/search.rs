//! The two searches: for the smallest limit, and for the largest value.

use std::time::Duration;

use serde::Serialize;
use vramcap_core::units::{Human, Size};
use vramcap_report::{Device, Report};

use super::failure::{Failure, Sign};
use super::limit::LimitSearch;
use super::tries::{Change, Stop, Tries, Try};
use super::vary::ValueSearch;
use super::{Forecast, Vary, adaptation, most, peak};
use crate::stderr::say;
use vramcap_report::verdict::{Verdict, fatal_need, may_have_given_up};

#[derive(Serialize)]
#[serde(untagged)]
pub enum Answer {
    Limit {
        limit: Option<u64>,
        /// The highest limit under which it failed.
        fails_with: Option<u64>,
        /// How the command came to succeed with less than at first.
        adaptation: Option<String>,
    },
    Value {
        largest: Option<u64>,
        /// The lowest value with which it failed.
        fails_with: Option<u64>,
        /// On a simulated card, the largest that leaves the forecast's margin free.
        largest_with_margin: Option<u64>,
    },
}

/// An answer, with the report of the try that it rests on; none where there is no answer.
pub type Found = (Answer, Option<Report>);

pub fn smallest_limit(
    tries: &mut Tries,
    precision: u64,
    timeout: Option<Duration>,
) -> Result<Found, Stop> {
    let (limit, fails_with) = (None, None);
    let nothing = Ok((
        Answer::Limit {
            limit,
            fails_with,
            adaptation: None,
        },
        None,
    ));
    let first = tries.run(Change::Nothing, timeout)?;
    if first.failure.is_some() {
        say_failure(
            &first,
            "the command has to succeed once before a limit can be fitted",
        )?;
        return nothing;
    }
    if is_idle(&first.report) {
        return nothing;
    }
    let timeout = timeout.unwrap_or(patience(first.took));
    let ceiling = most(&first.report, |device| device.limit);
    let forecast = first.without_cache(peak(&first.report));
    let mut search = LimitSearch::new(peak(&first.report), forecast, ceiling, precision);
    let mut best = None;
    while let Some(limit) = search.next_limit() {
        let tried = tries.run(Change::Limit(limit), Some(timeout))?;
        if tried.failure.is_none() {
            search.passed(limit, peak(&tried.report));
            best = Some((limit, tried.report));
        } else if matches!(tried.failure, Some(Failure::TimedOut))
            || tried.sign(&tries.routine).is_some()
        {
            search.failed(
                limit,
                fatal_need(&tried.report).map_or(peak(&tried.report), |(_, bytes)| bytes),
            );
        } else {
            let why = match &best {
                Some((limit, _)) => format!(
                    "the lowest limit that it has succeeded with is {}",
                    Size::Bytes(*limit)
                ),
                None => ONLY_ONCE.into(),
            };
            say_failure(&tried, &format!("{NOT_FOR_MEMORY}; {why}"))?;
            return nothing;
        }
    }
    let Some((limit, report)) = best else {
        say(ONLY_ONCE);
        return nothing;
    };
    let fails_with = search.highest_failure();
    let below = fails_with.map(|bytes| format!(", and fails with {}", Size::Bytes(bytes)));
    say(format_args!(
        "it succeeds with --limit {}{}",
        Size::Bytes(limit),
        below.unwrap_or_default()
    ));
    let adaptation = adaptation(&first.report, &report).inspect(|note| say(note));
    let limit = Some(limit);
    Ok((
        Answer::Limit {
            limit,
            fails_with,
            adaptation,
        },
        Some(report),
    ))
}

pub fn largest_value(
    tries: &mut Tries,
    vary: &Vary,
    timeout: Option<Duration>,
) -> Result<Found, Stop> {
    let mut climb = Climb::new(vary, timeout, None);
    let is_complete = climb.run(tries)?;
    let (name, fails_with) = (&vary.name, climb.search.lowest_failure());
    let answer = |largest, largest_with_margin| Answer::Value {
        largest,
        fails_with,
        largest_with_margin,
    };
    let best = climb.passes.last().filter(|_| is_complete);
    let best = best.filter(|(_, tried)| fails_with.is_some() || !is_idle(&tried.report));
    let Some((value, report)) = best.map(|(value, it)| (*value, it.report.clone())) else {
        return Ok((answer(None, None), None));
    };
    let beyond = match fails_with.zip(climb.sign) {
        Some((more, sign)) => format!("and {} with {name}={more}", sign.words()),
        None => "and that is the end of the range, so a larger value may fit too".into(),
    };
    let safest = match tries.simulate.is_given() {
        true => climb.with_the_margin(tries)?,
        false => None,
    };
    say(format_args!(
        "it succeeds with {name}={value}, at a peak of {}, {beyond}",
        Human(peak(&report))
    ));
    Ok((answer(Some(value), safest), Some(report)))
}

/// A search for the largest value, under one headroom.
struct Climb<'a> {
    vary: &'a Vary,
    timeout: Option<Duration>,
    headroom: Option<u64>,
    search: ValueSearch,
    /// In rising order.
    passes: Vec<(u64, Try)>,
    /// That of the lowest failure.
    sign: Option<Sign>,
}

impl<'a> Climb<'a> {
    fn new(vary: &'a Vary, timeout: Option<Duration>, headroom: Option<u64>) -> Self {
        Self {
            vary,
            timeout,
            headroom,
            search: ValueSearch::new(vary),
            passes: Vec::new(),
            sign: None,
        }
    }

    /// False if it had to stop, and has said why.
    fn run(&mut self, tries: &mut Tries) -> Result<bool, Stop> {
        while let Some(value) = self.search.next_value() {
            let best = self.passes.last();
            // The work may grow with the value.
            let scaled = |(least, tried): &(u64, Try)| {
                let times = value.div_ceil((*least).max(1)).try_into();
                patience(tried.took.saturating_mul(times.unwrap_or(u32::MAX)))
            };
            let change = Change::Value(self.vary, value, self.headroom);
            let tried = tries.run(change, self.timeout.or(best.map(scaled)))?;
            if tried.failure.is_none() {
                self.passed(value, tried);
                continue;
            }
            // A look at what is free is believed only where memory was short, or expected to be.
            let is_expected = self.search.estimate().is_some_and(|most| value >= most);
            let is_believed = |sign: &Sign| {
                *sign != Sign::FailedAfterALook
                    || (best.is_some() && (is_expected || may_have_given_up(&tried.report)))
            };
            let seen = tried.sign(&tries.routine);
            let sign = seen.filter(is_believed);
            if sign.is_some() {
                let need = fatal_need(&tried.report).map(|(device, need)| self.share(device, need));
                let share = need.unwrap_or_else(|| {
                    Some(self.share_held(&tried))
                        .filter(|it| *it > 1.0)
                        .unwrap_or(0.0)
                });
                self.search.failed(value, share);
                self.sign = sign;
            }
            if sign.is_none() || (best.is_none() && self.headroom.is_none()) {
                say_failure(&tried, &self.why_it_stops(value, seen))?;
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn why_it_stops(&self, value: u64, sign: Option<Sign>) -> String {
        let Vary { name, low, high } = self.vary;
        let why = match sign {
            None => NOT_FOR_MEMORY.into(),
            Some(Sign::RanOut) => {
                format!(
                    "nothing in {low}..{high} fits: it runs out of memory even with {name}={value}"
                )
            }
            Some(sign) => format!(
                "it {} with {name}={value}; only its own output says why, so the search stops",
                sign.words()
            ),
        };
        match self.passes.last() {
            Some((value, _)) => format!("{why}; it has succeeded with {name}={value}"),
            None => why,
        }
    }

    fn passed(&mut self, value: u64, tried: Try) {
        let was_tight = tried.cache.is_none() && most(&tried.report, |it| it.refusals) > 0;
        self.search
            .passed(value, self.share_held(&tried), was_tight);
        self.passes.push((value, tried));
    }

    /// The largest value that leaves the forecast's margin free. It goes on from the tries so far.
    fn with_the_margin(mut self, tries: &mut Tries) -> Result<Option<u64>, Stop> {
        let Some((largest, best)) = self.passes.pop() else {
            return Ok(None);
        };
        let Some(margin) = Forecast::margin_lacking(&best.report) else {
            return Ok(Some(largest));
        };
        let mut safer = Self::new(self.vary, self.timeout, Some(margin));
        for (value, tried) in self.passes {
            if Forecast::leaves_free(&tried.report, margin) {
                safer.passed(value, tried);
            }
        }
        if safer.passes.is_empty() && largest == self.vary.low {
            return Ok(None);
        }
        safer.search.rule_out(largest, safer.share_held(&best));
        let is_complete = safer.run(tries)?;
        Ok(safer.passes.last().filter(|_| is_complete).map(|it| it.0))
    }

    fn share_held(&self, tried: &Try) -> f64 {
        let each = tried.report.devices.iter();
        each.map(|it| self.share(it, tried.without_cache(it.peak).unwrap_or(it.peak)))
            .fold(0.0, f64::max)
    }

    /// What part of the job's room it takes to hold `bytes` on the card, with what it spilled.
    fn share(&self, device: &Device, bytes: u64) -> f64 {
        let headroom = self.headroom.unwrap_or(device.headroom);
        let withheld = device.others.unwrap_or(0).saturating_add(headroom);
        let room = device.limit.min(device.real_total.saturating_sub(withheld));
        (bytes as f64 + device.spilled_peak as f64) / (room as f64 + device.spill as f64).max(1.0)
    }
}

const NOT_FOR_MEMORY: &str = "that try did not fail for lack of GPU memory, so the search stops";
const ONLY_ONCE: &str =
    "it succeeded only the first time: does it need a fresh start, such as no output file?";

fn patience(expected: Duration) -> Duration {
    expected
        .saturating_mul(10)
        .saturating_add(Duration::from_secs(60))
}

/// Says so if it is.
fn is_idle(report: &Report) -> bool {
    if peak(report) == 0 {
        say("there is nothing to fit: the command held no GPU memory that vramcap saw");
    }
    peak(report) == 0
}

fn say_failure(tried: &Try, message: &str) -> Result<(), Stop> {
    tried.say_output()?;
    say(message);
    if fatal_need(&tried.report).is_some() {
        Verdict::of(&tried.report).lines().for_each(say);
    }
    Ok(())
}
