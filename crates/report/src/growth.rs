//! Whether memory is growing steadily. `health` and the verdict ask this of a timeline.

/// Fewer rises are no trend.
const LEAST_STEPS: usize = 4;
/// Several times what a timeline has. A report from elsewhere may have any number.
const MOST_HIGHS: usize = 4096;
/// A busy machine delays a step by this much, so timing that is finer says nothing.
const JITTER_MS: f64 = 250.0;
/// How long the next step may be overdue, at most, before the climb has stopped.
const GRACE_MS: f64 = 1000.0;

/// How much was held at some time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub at_ms: f64,
    pub bytes: u64,
}

/// A run of new highs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Climb {
    /// The index of the point that it starts from.
    pub first: usize,
    /// The index of its highest point.
    pub last: usize,
    pub steps: usize,
    pub bytes: u64,
    pub over_ms: f64,
}

impl Climb {
    pub fn bytes_a_second(&self) -> f64 {
        1000.0 * self.bytes as f64 / self.over_ms.max(1.0)
    }
}

/// The longest run of new highs that is even in size and in time, and is still going on at
/// `now_ms`. `points` come oldest first; any that are out of order or after `now_ms` are passed by.
pub fn climb(points: &[Point], now_ms: f64) -> Option<Climb> {
    let points = &points[..=points.iter().rposition(|it| it.at_ms <= now_ms)?];
    longest_run(points, 0, now_ms).or_else(|| {
        // A peak that has been freed since would hide a climb below it.
        let latest = points.last()?.bytes;
        let is_far_above = |it: &Point| it.bytes > latest.saturating_add(latest / 10);
        longest_run(points, points.iter().rposition(is_far_above)? + 1, now_ms)
    })
}

fn longest_run(points: &[Point], from: usize, now_ms: f64) -> Option<Climb> {
    let (mut indices, mut highs) = (Vec::new(), Vec::<Point>::new());
    for (index, point) in points.iter().enumerate().skip(from) {
        let passes = |high: &Point| point.bytes > high.bytes && point.at_ms >= high.at_ms;
        if point.at_ms <= now_ms && highs.last().is_none_or(passes) {
            indices.push(index);
            highs.push(*point);
        }
    }
    let mut starts =
        highs.len().saturating_sub(MOST_HIGHS)..highs.len().checked_sub(LEAST_STEPS)?;
    let start = starts
        .find(|it| is_even_in_time(&highs[*it..]) && is_due_to_go_on(&highs[*it..], now_ms))?;
    let (bytes, over_ms) = extent(&highs[start..]);
    Some(Climb {
        first: indices[start],
        last: *indices.last()?,
        steps: highs.len() - start - 1,
        bytes,
        over_ms,
    })
}

/// How far the run rose, and in what time.
fn extent(run: &[Point]) -> (u64, f64) {
    let (first, last) = (run[0], run[run.len() - 1]);
    (last.bytes - first.bytes, last.at_ms - first.at_ms)
}

/// Whether about half of the rise came in each half of the time.
fn is_even_in_time(run: &[Point]) -> bool {
    let (bytes, over_ms) = extent(run);
    let risen_after = |ms: f64| {
        let reached = run.partition_point(|it| it.at_ms - run[0].at_ms <= ms);
        run[reached.max(1) - 1].bytes - run[0].bytes
    };
    risen_after(over_ms / 2.0 + JITTER_MS) >= bytes / 5
        && risen_after(over_ms / 2.0 - JITTER_MS) <= bytes / 5 * 4
}

/// Whether the silence since the last step is one that the run has kept coming back from.
///
/// Pauses of half that length cut the run into bursts, of which none may be over a third of it. A
/// slow leak passes. A server that has started had long pauses too, but took much in one rush.
/// With no silence each step is a burst, which leaves out the load that a leak follows.
fn is_due_to_go_on(run: &[Point], now_ms: f64) -> bool {
    let (bytes, over_ms) = extent(run);
    let silence_ms = now_ms - run[run.len() - 1].at_ms - GRACE_MS.min(over_ms / 2.0);
    let mut burst = 0;
    run.windows(2).map(extent).all(|(rise, pause_ms)| {
        burst = rise
            + if pause_ms < silence_ms / 2.0 {
                burst
            } else {
                0
            };
        burst <= bytes / 3
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From stretches, each of a number of steps with the same pause in ms and the same rise.
    fn points(stretches: &[(usize, u32, i64)]) -> Vec<Point> {
        let (mut at_ms, mut bytes) = (0.0, 0u64);
        let steps = stretches.iter().flat_map(|it| vec![it; it.0]);
        let after = |(_, pause, rise): &(usize, u32, i64)| {
            at_ms += f64::from(*pause);
            bytes = bytes.saturating_add_signed(*rise);
            Point { at_ms, bytes }
        };
        steps.map(after).collect()
    }

    /// The rate that is found, this long after the last point.
    fn rate(stretches: &[(usize, u32, i64)], silence_ms: u32) -> Option<u64> {
        let points = points(stretches);
        let now_ms = points.last().map_or(0.0, |it| it.at_ms) + f64::from(silence_ms);
        climb(&points, now_ms).map(|it| it.bytes_a_second().round() as u64)
    }

    const MODEL: (usize, u32, i64) = (1, 0, 5000);

    #[test]
    fn a_leak_has_its_own_rate_whatever_was_loaded_before_it() {
        assert_eq!(rate(&[MODEL, (4, 1000, 10)], 500), Some(10));
        let load_in_pieces = [(50, 20, 100), (60, 1000, 10)];
        let found = rate(&load_in_pieces, 500);
        assert!(found.is_some_and(|it| it < 50), "{found:?}");
    }

    #[test]
    fn a_few_rises_or_none_are_no_growth() {
        assert_eq!(rate(&[], 0), None);
        assert_eq!(rate(&[MODEL, (3, 1000, 10)], 0), None);
        assert_eq!(rate(&[MODEL, (50, 1000, 0)], 0), None);
    }

    #[test]
    fn growth_that_has_stopped_is_no_growth() {
        let leak = [MODEL, (100, 1000, 10)];
        assert_eq!(rate(&leak, 2900), Some(10));
        assert_eq!(rate(&leak, 3100), None);
    }

    #[test]
    fn a_server_that_has_started_is_not_growing_despite_its_long_pauses() {
        let context = [(1, 0, 300), (1, 9000, 50)];
        let (weights, profile) = ((8, 250, 400), [(1, 20_000, 600), (1, 12_000, 100)]);
        for cache in [(1, 8000, 6000), (6, 250, 1000)] {
            for graphs in [(0, 0, 0), (1, 10_000, 40), (12, 500, 4)] {
                let start = [&context[..], &[weights], &profile, &[cache, graphs]].concat();
                assert_eq!(rate(&start, 3000), None, "{cache:?}, {graphs:?}");
            }
        }
    }

    #[test]
    fn a_slow_leak_is_growing_between_its_steps() {
        let hourly = [MODEL, (5, 3_600_000, 36_000)];
        assert_eq!(rate(&hourly, 3_500_000), Some(10));
        assert_eq!(rate(&hourly, 3 * 3_600_000), None);
    }

    #[test]
    fn so_is_one_that_comes_in_bursts() {
        let burst = [(1, 59_000, 120), (4, 250, 120)];
        let leak = [&[MODEL][..], &burst.repeat(5)].concat();
        assert_eq!(rate(&leak, 55_000), Some(10));
        assert_eq!(rate(&leak, 180_000), None);
    }

    #[test]
    fn a_climb_is_seen_below_an_earlier_peak_and_through_scratch_memory() {
        let after_a_peak = [MODEL, (1, 1000, -4000), (5, 1000, 10)];
        assert_eq!(rate(&after_a_peak, 0), Some(10));
        let turn = [(1, 500, 2010), (1, 500, -2000)];
        assert_eq!(rate(&turn.repeat(9), 0), Some(10));
    }

    #[test]
    fn a_quick_climb_survives_a_hiccup_and_is_soon_over() {
        let points = points(&[(90, 0, 16), (1, 80, 16), (3, 0, 16)]);
        assert_eq!(climb(&points, 80.0).map(|it| it.bytes), Some(93 * 16));
        assert_eq!(climb(&points, 500.0), None);
    }

    #[test]
    fn what_comes_after_now_is_left_out() {
        let points = points(&[MODEL, (5, 1000, 10), (1, 1000, 9000)]);
        let found = climb(&points, 5000.0).unwrap();
        assert_eq!((found.first, found.last, found.steps), (0, 5, 5));
    }
}
