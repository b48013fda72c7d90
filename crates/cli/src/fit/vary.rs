//! `--vary`: the number in a command, and which value of it to try next.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::str::FromStr;

#[derive(Clone)]
pub struct Vary {
    pub name: String,
    pub low: u64,
    pub high: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum VaryError {
    #[error("expected NAME=LOW..HIGH, such as n=1..256")]
    Form,
    #[error("a name is made of letters, digits, - and _")]
    Name,
    #[error("{0:?} is not a whole number from 0 to {MOST}")]
    Number(String),
    #[error("the range is empty, as {0} is above {1}")]
    Empty(u64, u64),
}

/// Up to here a float holds every whole number.
const MOST: u64 = 1 << 53;

impl FromStr for Vary {
    type Err = VaryError;

    fn from_str(text: &str) -> Result<Self, VaryError> {
        let (name, range) = text.split_once('=').ok_or(VaryError::Form)?;
        let (low, high) = range.split_once("..").ok_or(VaryError::Form)?;
        let name = name.trim();
        if name.is_empty()
            || !name
                .chars()
                .all(|it| it.is_alphanumeric() || "-_".contains(it))
        {
            return Err(VaryError::Name);
        }
        let number = |text: &str| {
            let parsed = text.trim().parse().ok().filter(|it| *it <= MOST);
            parsed.ok_or_else(|| VaryError::Number(text.into()))
        };
        match (number(low)?, number(high)?) {
            (low, high) if low > high => Err(VaryError::Empty(low, high)),
            (low, high) => Ok(Self {
                name: name.into(),
                low,
                high,
            }),
        }
    }
}

impl Vary {
    pub fn placeholder(&self) -> String {
        format!("{{{}}}", self.name)
    }

    /// `words` with `value` in place of each placeholder.
    pub fn put(&self, value: u64, words: &[OsString]) -> Vec<OsString> {
        let (placeholder, value) = (self.placeholder(), value.to_string());
        let put = |word: &OsString| {
            let mut bytes = Vec::new();
            for chunk in word.as_bytes().utf8_chunks() {
                bytes.extend(chunk.valid().replace(&placeholder, &value).bytes());
                bytes.extend(chunk.invalid());
            }
            OsString::from_vec(bytes)
        };
        words.iter().map(put).collect()
    }
}

/// A value that was tried, and the share of its room that the job held or needed.
#[derive(Clone, Copy)]
struct Point {
    value: u64,
    share: f64,
}

impl Point {
    /// Where the line from here through `other` fills the room; none unless it rises.
    fn fills_at(self, other: Self) -> Option<u64> {
        let slope = (other.share - self.share) / (other.value as f64 - self.value as f64);
        let value = self.value as f64 + (1.0 - self.share) / slope;
        // Rounding must not cost a job that fits exactly its last step.
        (slope > 0.0).then_some((value + 1e-6) as u64)
    }
}

pub struct ValueSearch {
    low: u64,
    high: u64,
    /// In rising order.
    passes: Vec<Point>,
    /// The lowest that failed.
    failure: Option<Point>,
    /// A whole need above the range.
    beyond: Option<Point>,
    /// How many tries have passed that the peaks before them said would not.
    surprises: u32,
    /// Whether a peak was held down by the room, and so says nothing of how much more would fit.
    was_tight: bool,
    failures: u32,
    has_just_failed: bool,
}

impl ValueSearch {
    pub fn new(vary: &Vary) -> Self {
        Self {
            low: vary.low,
            high: vary.high,
            passes: Vec::new(),
            failure: None,
            beyond: None,
            surprises: 0,
            was_tight: false,
            failures: 0,
            has_just_failed: false,
        }
    }

    /// The largest value that the peaks so far say would fit.
    pub fn estimate(&self) -> Option<u64> {
        // As if all of the peak grew with the value, which errs on the low side.
        let (value, share) = (0, 0.0);
        let in_proportion = || self.passes.last()?.fills_at(Point { value, share });
        self.by_slope().or_else(in_proportion)
    }

    fn by_slope(&self) -> Option<u64> {
        let (best, earlier) = self.passes.split_last()?;
        best.fills_at(self.beyond.or(earlier.last().copied())?)
    }

    pub fn next_value(&self) -> Option<u64> {
        let Some(best) = self.passes.last() else {
            return self.failure.is_none().then_some(self.low);
        };
        let end = self.failure.map_or(self.high + 1, |it| it.value);
        if end - best.value <= 1 {
            return None;
        }
        // Of a wide range, this halves the number of digits.
        let middle = match end / best.value.max(1) {
            ..8 => best.value.midpoint(end),
            _ => (best.value.max(1) as f64 * end as f64).sqrt() as u64,
        };
        let estimate = self.estimate().unwrap_or(best.value * 2);
        let is_level = matches!(self.passes[..], [first, .., last] if last.share <= first.share);
        let guess = match (self.failure, self.has_just_failed) {
            // The peaks so far may have been the optimiser's, which hides how the need grows.
            (Some(_), true) if best.share < 0.9 => best.value.midpoint(end),
            (Some(failure), true) if self.surprises == 0 && self.failures <= 2 => {
                // The estimate was too high, most often by little.
                let step = if self.failures == 1 {
                    1
                } else {
                    (end / 32).max(2)
                };
                let by_need = best.fills_at(failure).unwrap_or(end);
                by_need.min(end.saturating_sub(step))
            }
            (Some(_), false) if self.surprises == 0 && estimate < end && self.passes.len() < 6 => {
                estimate
            }
            (Some(_), _) => middle,
            // The value has not begun to tell, so the peak is no measure of how far there is to go.
            (None, _) if is_level && !self.was_tight => middle,
            (None, _) if self.surprises == 0 && self.passes.len() < 6 => estimate,
            (None, _) if best.share < 0.5 => estimate.max(best.value * 4),
            // A cache shrinks under pressure, so the peak stays level and tells nothing more.
            (None, _) => {
                let doublings = self
                    .surprises
                    .max(self.passes.len().saturating_sub(4) as u32);
                let least = (best.value / if self.was_tight { 10 } else { 64 }).max(2);
                let step = least.saturating_mul(1 << (doublings - 1).min(40));
                best.value.saturating_add(step)
            }
        };
        Some(guess.clamp(best.value + 1, end - 1))
    }

    /// `was_tight` if it was refused something on the way, as a cache that has to shrink is.
    pub fn passed(&mut self, value: u64, share: f64, was_tight: bool) {
        let was_expected = self.passes.len() < 2 || self.by_slope().is_none_or(|it| value <= it);
        let is_full = share > 0.9;
        self.surprises += u32::from(is_full && (was_tight || !was_expected));
        self.was_tight |= is_full && was_tight;
        self.passes.push(Point { value, share });
        self.has_just_failed = false;
    }

    /// `share` is what it needed, as far as it came.
    pub fn failed(&mut self, value: u64, share: f64) {
        self.failure = Some(Point { value, share });
        (self.failures, self.has_just_failed) = (self.failures + 1, true);
    }

    /// Ends the range before a value that another search has seen take `share` of this one's room.
    pub fn rule_out(&mut self, value: u64, share: f64) {
        self.high = value.saturating_sub(1);
        self.beyond = Some(Point { value, share });
    }

    pub fn lowest_failure(&self) -> Option<u64> {
        self.failure.map(|it| it.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The answer and the number of tries. `job` gives whether it passes, and its share.
    fn search(range: &str, job: impl Fn(f64) -> (bool, f64)) -> (Option<u64>, u32) {
        let (mut search, mut tries) = (ValueSearch::new(&range.parse().unwrap()), 0);
        while let Some(value) = search.next_value() {
            tries += 1;
            assert!(tries < 100 && (search.low..=search.high).contains(&value));
            match job(value as f64) {
                (true, share) => search.passed(value, share, false),
                (false, share) => search.failed(value, share),
            }
        }
        (search.passes.last().map(|it| it.value), tries)
    }

    #[test]
    fn a_need_that_grows_in_a_line_takes_at_most_four_tries() {
        for largest in 1..=300 {
            let share = |value: f64| 0.2 + 0.8 * value / (largest as f64 + 0.5);
            let (found, tries) = search("n=1..256", |it| (share(it) <= 1.0, share(it)));
            assert_eq!(found, Some(largest.min(256)));
            assert!(tries <= 4, "{largest}: {tries}");
        }
    }

    #[test]
    fn a_need_that_an_optimiser_hides_at_first_takes_few_tries() {
        for largest in 40..=500 {
            let by_batch = |value: f64| 0.05 + 0.95 * value / (largest as f64 + 0.5);
            let share = |value: f64| by_batch(value).max(0.2 + value / 5000.0);
            // A try that fails has shown only that it needs more than there is.
            let (found, tries) = search("n=1..512", |it| (share(it) <= 1.0, share(it).min(1.05)));
            assert_eq!(found, Some(largest));
            assert!(tries <= 11, "{largest}: {tries}");
        }
    }

    #[test]
    fn a_length_beside_weights_that_nearly_fill_the_card_takes_few_tries() {
        for (low, largest) in [(1, 700), (128, 9000), (1, 40_000)] {
            for weights in [0.7, 0.9, 0.97] {
                // Short inputs fit in what the allocator has to spare.
                let grown = |value: f64| (value / (largest as f64 + 0.5) - 0.05).max(0.0) / 0.95;
                let share = |value: f64| weights + (1.0 - weights) * grown(value);
                let range = format!("n={low}..131072");
                let (found, tries) = search(&range, |it| (share(it) <= 1.0, share(it)));
                assert_eq!(found, Some(largest));
                assert!(tries <= 9, "{range}, {largest}, {weights}: {tries}");
            }
        }
    }

    #[test]
    fn the_answer_is_exact_and_soon_found_whatever_the_peaks_say() {
        let shapes: [fn(f64) -> f64; 7] = [
            |_| 0.0,
            |_| 0.5,
            |_| 1.0,
            |part| part * part,
            |part| part.sqrt(),
            |part| (part * 1.3).min(1.0),
            |part| 1.0 / (1.0 + part),
        ];
        for (index, shape) in shapes.into_iter().enumerate() {
            for largest in (0..5000).step_by(37) {
                let job = |it: f64| (it <= largest as f64, shape(it / (largest as f64 + 0.5)));
                let (found, tries) = search("n=0..4096", job);
                assert_eq!(found, Some(largest.min(4096)));
                assert!(tries <= 30, "shape {index}, {largest}: {tries}");
            }
        }
    }
}
