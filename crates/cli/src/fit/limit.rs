//! Chooses which limit to try next. A try can take hours, so the likeliest answer comes first.

use vramcap_core::units::MIB;

const PAGE: u64 = 2 * MIB;

#[derive(Clone, Copy)]
struct Pass {
    limit: u64,
    peak: u64,
}

pub struct LimitSearch {
    precision: u64,
    /// The first try, whose limit was not ours.
    first: Pass,
    /// What it is expected to need, where that is clearly less than its peak.
    forecast: Option<u64>,
    /// The later ones that passed, each under a lower limit.
    passes: Vec<Pass>,
    /// The highest limit that failed; 0 before any has.
    failed: u64,
    failures: u32,
    /// The most that a failed try was seen to need. A cache may make it too high, so it is a hint.
    need: u64,
}

impl LimitSearch {
    /// `peak` was measured under `ceiling`.
    pub fn new(peak: u64, forecast: Option<u64>, ceiling: u64, precision: u64) -> Self {
        let (limit, peak) = (ceiling, peak.max(1).next_multiple_of(PAGE));
        Self {
            precision: (precision - precision % PAGE).max(PAGE),
            first: Pass { limit, peak },
            forecast: forecast.filter(|it| it.saturating_add(precision) < peak),
            passes: Vec::new(),
            failed: 0,
            failures: 0,
            need: 0,
        }
    }

    pub fn next_limit(&self) -> Option<u64> {
        let Some(best) = self.passes.last() else {
            return self.before_any_pass();
        };
        // A failure here ends the search.
        let closing = best.limit.checked_sub(self.precision);
        let closing = closing.filter(|limit| *limit > self.failed)?;
        let guess = match self.failed {
            0 if self.forecast.is_some() && !self.follows_its_limit(*best) => {
                best.limit.saturating_sub(self.stride())
            }
            0 => self.on_the_way_down(*best),
            _ => self.between(*best),
        };
        Some(
            guess
                .next_multiple_of(PAGE)
                .max(self.failed + PAGE)
                .min(closing),
        )
    }

    /// Most programs need their peak, and one failure just below it shows that. That try comes
    /// first, because a program that passes it need never be tried at its peak.
    fn before_any_pass(&self) -> Option<u64> {
        let Pass { limit, peak } = self.first;
        let guess = match self.failed.checked_sub(peak) {
            None if self.forecast.is_some() => match (self.forecast, self.failed) {
                (Some(forecast), 0) => forecast.max(1).next_multiple_of(PAGE),
                (_, failed) => failed.saturating_add(self.stride()).min(peak),
            },
            None if self.failed == 0 && peak > self.precision => peak - self.precision,
            None => peak,
            Some(above) => {
                let further = peak.saturating_add(above.saturating_mul(4).max(self.precision));
                further.max(self.need)
            }
        };
        Some(guess.min(limit)).filter(|guess| *guess > self.failed)
    }

    /// How far to go on from a forecast, which is seldom far out.
    fn stride(&self) -> u64 {
        let tries = self.passes.len() as u32 + self.failures;
        self.precision
            .saturating_mul(1 << tries.saturating_sub(1).min(40))
    }

    fn on_the_way_down(&self, best: Pass) -> u64 {
        let before = *self.passes.iter().rev().nth(1).unwrap_or(&self.first);
        if self.follows_its_limit(best) {
            // It follows its limit. On the line through two tries, this is where the peak meets it.
            let fell = before.peak as f64 - best.peak as f64;
            let slope = (fell / (before.limit - best.limit) as f64).clamp(0.0, 0.99);
            let drop = (best.limit - best.peak) as f64 / (1.0 - slope);
            return best.limit - (drop as u64).min(best.limit / 16 * 15);
        }
        if self.passes.len() > 1 && self.follows_its_limit(before) {
            return best.limit;
        }
        // It gives up a cache when it must, and a cache is seldom a large part of the peak.
        let parts = 16 >> (self.passes.len() - 1).min(3);
        best.limit - best.limit / parts
    }

    fn follows_its_limit(&self, pass: Pass) -> bool {
        pass.peak.saturating_add(self.precision) < pass.limit
    }

    fn between(&self, best: Pass) -> u64 {
        if self.follows_its_limit(best) && self.failures == 1 {
            // The line was drawn a little too low.
            return self.failed.saturating_add(self.precision);
        }
        let is_hinted = (self.failed..=best.limit).contains(&self.need) && self.failures <= 2;
        let least = if is_hinted { self.need } else { self.failed };
        // Halved in whole steps of the precision, so that no try is spent on a remainder.
        let steps = (best.limit - least).div_ceil(self.precision);
        best.limit - steps / 2 * self.precision
    }

    pub fn passed(&mut self, limit: u64, peak: u64) {
        self.passes.push(Pass { limit, peak });
    }

    /// `need` is what it would have held with the request that it was refused.
    pub fn failed(&mut self, limit: u64, need: u64) {
        (self.failed, self.need) = (limit, need.max(self.need));
        self.failures += 1;
    }

    pub fn highest_failure(&self) -> Option<u64> {
        (self.failed > 0).then_some(self.failed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CEILING: u64 = 12_226 * MIB;

    /// The answer and the number of tries, for a job that gives its peak or its need under a limit.
    fn search(
        precision: u64,
        forecast: Option<u64>,
        job: impl Fn(u64) -> Result<u64, u64>,
    ) -> (u64, u32) {
        let mut search = LimitSearch::new(job(CEILING).unwrap(), forecast, CEILING, precision);
        let mut tries = 1;
        while let Some(limit) = search.next_limit() {
            tries += 1;
            assert!(tries < 30 && (1..=CEILING).contains(&limit));
            match job(limit) {
                Ok(peak) => search.passed(limit, peak),
                Err(need) => search.failed(limit, need),
            }
        }
        (search.passes.last().unwrap().limit, tries)
    }

    #[test]
    fn every_need_is_found_within_the_precision_whatever_the_hints_say() {
        for precision in [1, 3 * MIB, 64 * MIB, u64::MAX] {
            for need in (1..12_226).step_by(7).map(|mib| mib * MIB) {
                for hint in [0, need / 2, need, need * 2] {
                    let job = |limit: u64| match limit >= need {
                        true => Ok(limit.min(1001 * MIB)),
                        false => Err(hint),
                    };
                    let (limit, _) = search(precision, Some(hint).filter(|it| *it > 0), job);
                    assert!(limit - need <= precision.max(PAGE), "{need} {precision}");
                }
            }
        }
    }

    #[test]
    fn a_job_that_takes_a_share_of_its_limit_needs_few_tries() {
        for percent in [10, 50, 90] {
            let job = |limit: u64| {
                let peak = 900 * MIB + limit.saturating_sub(500 * MIB) / 100 * percent;
                if peak <= limit { Ok(peak) } else { Err(peak) }
            };
            let (_, tries) = search(64 * MIB, None, job);
            assert!(tries <= 7, "{percent}: {tries}");
        }
    }
}
