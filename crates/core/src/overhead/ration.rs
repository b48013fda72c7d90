//! A rate limit: up to `BURST` at once, and one for each `INTERVAL_US` in the long run.

/// Holds the time at which all that was taken so far will have been paid off.
#[derive(Default)]
pub(super) struct Ration<const BURST: u64, const INTERVAL_US: u64>(u64);

impl<const BURST: u64, const INTERVAL_US: u64> Ration<BURST, INTERVAL_US> {
    pub fn has_some(&self, now_us: u64) -> bool {
        self.0 <= now_us + (BURST - 1) * INTERVAL_US
    }

    /// False if there is none left.
    pub fn take(&mut self, now_us: u64) -> bool {
        let has_some = self.has_some(now_us);
        if has_some {
            self.0 = self.0.max(now_us) + INTERVAL_US;
        }
        has_some
    }
}
