//! Lengths of time, as flags take them: `90`, `90s`, `1.5m` or `2h`.

use std::time::Duration;

const UNITS: [(&str, f64); 5] = [
    ("ms", 0.001),
    ("s", 1.0),
    ("min", 60.0),
    ("m", 60.0),
    ("h", 3600.0),
];

/// A bare number is seconds.
pub fn parse(text: &str) -> Result<Duration, String> {
    let in_unit = |(name, seconds)| Some((text.strip_suffix(name)?, seconds));
    let (number, seconds) = UNITS.into_iter().find_map(in_unit).unwrap_or((text, 1.0));
    let number = number.trim().parse::<f64>().ok();
    number
        .and_then(|number| Duration::try_from_secs_f64(number * seconds).ok())
        .ok_or_else(|| "expected a time, such as 90s, 10m or 2h".into())
}

pub fn parse_timeout(text: &str) -> Result<Duration, String> {
    let above_zero = parse(text).ok().filter(|it| !it.is_zero());
    above_zero.ok_or_else(|| "expected a time above 0, such as 90s, 10m or 2h".into())
}
