//! The two searches: for the smallest limit, and for the largest value.

use std::time::Duration;

use serde::Serialize;
use vramcap_core::units::{Human, Size};
use vramcap_report::{Device, Report};

use super::limit::LimitSearch;
use super::tries::{Change, Stop, Tries, Try};
use super::vary::ValueSearch;
use super::{Vary, adaptation, most, peak};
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
    if !first.passed {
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
        if tried.passed {
            search.passed(limit, peak(&tried.report));
            best = Some((limit, tried.report));
        } else if tried.timed_out || lacked_memory(&tried, true) {
            search.failed(
                limit,
                fatal_need(&tried.report).map_or(0, |(_, bytes)| bytes),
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
    let (name, mut search) = (&vary.name, ValueSearch::new(vary));
    let nothing = |fails_with| {
        Ok((
            Answer::Value {
                largest: None,
                fails_with,
            },
            None,
        ))
    };
    let mut best: Option<(u64, Try)> = None;
    while let Some(value) = search.next_value() {
        // The work may grow with the value.
        let scaled = |(least, tried): &(u64, Try)| {
            let times = value.div_ceil((*least).max(1));
            patience(
                tried
                    .took
                    .saturating_mul(times.try_into().unwrap_or(u32::MAX)),
            )
        };
        let tried = tries.run(
            Change::Value(vary, value),
            timeout.or(best.as_ref().map(scaled)),
        )?;
        let report = &tried.report;
        if tried.passed {
            let shares = report
                .devices
                .iter()
                .map(|it| share(it, tried.without_cache(it.peak).unwrap_or(it.peak)));
            search.passed(
                value,
                shares.fold(0.0, f64::max),
                tried.cache.is_none() && most(report, |it| it.refusals) > 0,
            );
            best = Some((value, tried));
        } else if !lacked_memory(&tried, search.estimate().is_none_or(|most| value >= most)) {
            let so_far = best.map(|(value, _)| format!("; it has succeeded with {name}={value}"));
            say_failure(
                &tried,
                &format!("{NOT_FOR_MEMORY}{}", so_far.unwrap_or_default()),
            )?;
            return nothing(search.lowest_failure());
        } else if best.is_none() {
            let range = format!("{}..{}", vary.low, vary.high);
            say_failure(
                &tried,
                &format!("nothing in {range} fits: it runs out of memory even with {name}={value}"),
            )?;
            return nothing(Some(value));
        } else {
            search.failed(
                value,
                fatal_need(report).map_or(0.0, |(device, need)| share(device, need)),
            );
        }
    }
    let fails_with = search.lowest_failure();
    let best = best.filter(|(_, tried)| fails_with.is_some() || !is_idle(&tried.report));
    let Some((value, Try { report, .. })) = best else {
        return nothing(fails_with);
    };
    let beyond = match fails_with {
        Some(more) => format!("and runs out of memory with {name}={more}"),
        None => "and that is the end of the range, so a larger value may fit too".into(),
    };
    say(format_args!(
        "it succeeds with {name}={value}, at a peak of {}, {beyond}",
        Human(peak(&report))
    ));
    let largest = Some(value);
    Ok((
        Answer::Value {
            largest,
            fails_with,
        },
        Some(report),
    ))
}

const NOT_FOR_MEMORY: &str = "that try did not fail for lack of GPU memory, so the search stops";
const ONLY_ONCE: &str =
    "it succeeded only the first time: does it need a fresh start, such as no output file?";

fn patience(expected: Duration) -> Duration {
    expected
        .saturating_mul(10)
        .saturating_add(Duration::from_secs(60))
}

/// What part of the job's room it takes to hold `bytes` on the card, with what it spilled.
fn share(device: &Device, bytes: u64) -> f64 {
    let withheld = device.others.unwrap_or(0).saturating_add(device.headroom);
    let room = device.limit.min(device.real_total.saturating_sub(withheld));
    (bytes as f64 + device.spilled_peak as f64) / (room as f64 + device.spill as f64).max(1.0)
}

/// Some programs look at what is free and give up without asking. That is believed where the try
/// `was_expected` to be short of memory.
fn lacked_memory(tried: &Try, was_expected: bool) -> bool {
    let report = &tried.report;
    let has_looked = report.devices.iter().any(|it| it.last_free.is_some());
    let is_its_own_limit = most(report, |it| it.refusals) == 0 && tried.says_out_of_memory();
    fatal_need(report).is_some()
        || is_its_own_limit
        || (has_looked && (was_expected || may_have_given_up(report)))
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
