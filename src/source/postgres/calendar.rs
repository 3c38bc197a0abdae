//! Dates, times and intervals as the pinned session prints them: ISO dates in UTC, and ISO 8601 intervals.

use crate::change::{Date, Interval, Time, Timestamp};

const SECOND: i64 = 1_000_000;

/// `2024-02-29`, perhaps with a longer year or ` BC`.
pub fn date(text: &[u8]) -> Option<Date> {
    let (mut text, before_christ) = era(text);
    let date = take_date(&mut text, before_christ)?;
    text.is_empty().then_some(date)
}

/// `13:45:00.25`.
pub fn time(mut text: &[u8]) -> Option<Time> {
    let time = take_time(&mut text)?;
    text.is_empty().then_some(time)
}

/// `13:45:00-03:30`, with the offset in seconds east.
pub fn time_with_zone(mut text: &[u8]) -> Option<(Time, i32)> {
    let text = &mut text;
    let time = take_time(text)?;
    let sign = if skip(text, b'-') { -1 } else { skip(text, b'+').then_some(1)? };
    let mut offset = i32::from(pair(text)?) * 3600;
    for unit in [60, 1] {
        if skip(text, b':') {
            offset += i32::from(pair(text)?) * unit;
        }
    }
    text.is_empty().then_some((time, sign * offset))
}

/// A date, a time, then exactly `zone`, then perhaps ` BC`.
#[inline]
pub fn timestamp(text: &[u8], zone: &[u8]) -> Option<Timestamp> {
    let (mut text, before_christ) = era(text);
    let date = take_date(&mut text, before_christ)?;
    skip(&mut text, b' ').then_some(())?;
    let time = take_time(&mut text)?;
    (text == zone).then_some(Timestamp { date, time })
}

/// `P1Y-2M3DT4H-5M-6.5S`: each field has its own sign.
pub fn interval(text: &[u8]) -> Option<Interval> {
    let text = &mut text.strip_prefix(b"P").filter(|fields| !fields.is_empty())?;
    // Months, days and microseconds, wide enough that no field can overflow them.
    let (mut sums, mut in_time) = ([0_i128; 3], false);
    while !text.is_empty() {
        in_time |= skip(text, b'T');
        let sign = if skip(text, b'-') { -1 } else { 1 };
        let (whole, micros) = (number(text)?, fraction(text)?);
        let (sum, unit) = match (in_time, text.split_off_first()?, micros) {
            (false, b'Y', 0) => (&mut sums[0], 12),
            (false, b'M', 0) => (&mut sums[0], 1),
            (false, b'D', 0) => (&mut sums[1], 1),
            (true, b'H', 0) => (&mut sums[2], 3600 * SECOND),
            (true, b'M', 0) => (&mut sums[2], 60 * SECOND),
            (true, b'S', _) => (&mut sums[2], SECOND),
            _ => return None,
        };
        *sum = sum.checked_add(sign * (i128::from(whole) * i128::from(unit) + i128::from(micros)))?;
    }
    let [months, days, micros] = sums;
    Some(Interval { months: months.try_into().ok()?, days: days.try_into().ok()?, micros: micros.try_into().ok()? })
}

#[inline]
fn era(text: &[u8]) -> (&[u8], bool) {
    text.strip_suffix(b" BC").map_or((text, false), |rest| (rest, true))
}

#[inline]
fn take_date(text: &mut &[u8], before_christ: bool) -> Option<Date> {
    let year = i32::try_from(number(text)?).ok()?;
    let (month, day) = (pair_after(text, b'-')?, pair_after(text, b'-')?);
    let year = if before_christ { 1 - year } else { year };
    ((1..=12).contains(&month) && (1..=31).contains(&day)).then_some(Date { year, month, day })
}

#[inline]
fn take_time(text: &mut &[u8]) -> Option<Time> {
    let [hour, minute, second] = [pair(text)?, pair_after(text, b':')?, pair_after(text, b':')?].map(i64::from);
    let micros = ((hour * 60 + minute) * 60 + second) * SECOND + fraction(text)?;
    (micros <= 24 * 3600 * SECOND).then_some(Time { micros })
}

/// The microseconds after a point; 0 without one.
#[inline]
fn fraction(text: &mut &[u8]) -> Option<i64> {
    if !skip(text, b'.') {
        return Some(0);
    }
    let before = text.len();
    let digits = number(text)?;
    Some(digits * 10_i64.pow(6_usize.checked_sub(before - text.len())? as u32))
}

#[inline]
fn number(text: &mut &[u8]) -> Option<i64> {
    let count = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let digits = text.split_off(..count).filter(|_| (1..=18).contains(&count))?;
    Some(digits.iter().fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0')))
}

#[inline]
fn pair(text: &mut &[u8]) -> Option<u8> {
    match *text.split_off(..2)? {
        [tens @ b'0'..=b'9', ones @ b'0'..=b'9'] => Some((tens - b'0') * 10 + (ones - b'0')),
        _ => None,
    }
}

#[inline]
fn pair_after(text: &mut &[u8], separator: u8) -> Option<u8> {
    skip(text, separator).then(|| pair(text))?
}

/// Takes `byte` off the front if it is there.
#[inline]
pub fn skip(text: &mut &[u8], byte: u8) -> bool {
    text.strip_prefix(&[byte]).map(|rest| *text = rest).is_some()
}
