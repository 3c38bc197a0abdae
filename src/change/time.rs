//! Dates and times as calendar fields, so that every value a database accepts fits.
//!
//! Each prints as ISO 8601. A year outside 0 to 9999 takes a sign and at least six digits.

use std::fmt;

use super::value::Value;

const SECOND: u64 = 1_000_000;
/// The days in 400 years, after which the calendar repeats.
const ERA_DAYS: i64 = 146_097;
/// The days from 0000-03-01 to 1970-01-01. Counting from March puts the leap day last.
const EPOCH_DAYS: i64 = 719_468;

/// A day of the proleptic Gregorian calendar.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Date {
    /// The year as ISO 8601 counts it: 0 is 1 BC.
    pub year: i32,
    /// 1 to 12; from MySQL also 0.
    pub month: u8,
    /// 1 to 31; from MySQL also 0.
    pub day: u8,
}

/// A time of day, up to and including 24:00. MySQL's may be any length of time within 839 hours, negative too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time {
    /// Microseconds since midnight.
    pub micros: i64,
}

/// A date and a time of day.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp {
    /// The day.
    pub date: Date,
    /// The time on that day.
    pub time: Time,
}

/// A length of time in three parts, because months and days have no fixed length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Interval {
    /// Whole months.
    pub months: i32,
    /// Whole days.
    pub days: i32,
    /// The rest.
    pub micros: i64,
}

impl Date {
    /// The days since 1970-01-01.
    pub fn unix_days(self) -> i64 {
        let year = i64::from(self.year) - i64::from(self.month <= 2);
        let (era, year) = (year.div_euclid(400), year.rem_euclid(400));
        let day = (153 * ((i64::from(self.month) + 9) % 12) + 2) / 5 + i64::from(self.day) - 1;
        era * ERA_DAYS + year * 365 + year / 4 - year / 100 + day - EPOCH_DAYS
    }

    /// False for the zero dates, and days such as February 30, that MySQL can hold.
    pub fn exists(self) -> bool {
        (1..=12).contains(&self.month) && (1..=28).contains(&self.day)
            || Self::from_unix_days(self.unix_days()) == Some(self)
    }

    /// The day so many days after 1970-01-01, if its year fits.
    pub fn from_unix_days(days: i64) -> Option<Self> {
        let days = days.checked_add(EPOCH_DAYS)?;
        let (era, day) = (days.div_euclid(ERA_DAYS), days.rem_euclid(ERA_DAYS));
        let year = (day - day / 1460 + day / 36_524 - day / (ERA_DAYS - 1)) / 365;
        let day = day - (year * 365 + year / 4 - year / 100);
        let from_march = (5 * day + 2) / 153;
        let month = (from_march + 2) % 12 + 1;
        let year = (era * 400 + year + i64::from(month <= 2)).try_into().ok()?;
        Some(Self { year, month: month as u8, day: (day - (153 * from_march + 2) / 5 + 1) as u8 })
    }
}

impl Time {
    /// The microseconds in a day.
    pub(crate) const DAY: i64 = 86_400_000_000;
}

impl Timestamp {
    /// The microseconds since 1970. PostgreSQL's last years need more than 64 bits.
    pub fn unix_micros(self) -> i128 {
        i128::from(self.date.unix_days()) * i128::from(Time::DAY) + i128::from(self.time.micros)
    }

    /// The moment so many microseconds after 1970, if its year fits.
    pub fn from_unix_micros(micros: i128) -> Option<Self> {
        let date = Date::from_unix_days(micros.div_euclid(Time::DAY.into()).try_into().ok()?)?;
        Some(Self { date, time: Time { micros: micros.rem_euclid(Time::DAY.into()) as i64 } })
    }
}

/// A date, time or interval in ISO 8601, held on the stack.
pub(crate) struct Iso {
    /// The longest form, an interval with every part at its least, takes 56.
    bytes: [u8; 64],
    len: usize,
}

impl Iso {
    const EMPTY: Self = Self { bytes: [0; 64], len: 0 };

    /// The text of a temporal value, with no trailing zeros in its fraction. Other values have none.
    pub fn of(value: Value<'_>) -> Option<Self> {
        let mut iso = Self::EMPTY;
        match value {
            Value::Date(date) => iso.date(date),
            Value::Time(time) => iso.time(time),
            Value::TimeTz(time, offset) => iso.time(time).offset(offset),
            Value::Timestamp(at) => iso.date(at.date).text("T").time(at.time),
            Value::TimestampTz(at) => iso.date(at.date).text("T").time(at.time).text("Z"),
            Value::Interval(interval) => iso.interval(interval),
            Value::Infinity => iso.text("infinity"),
            Value::NegInfinity => iso.text("-infinity"),
            _ => return None,
        };
        Some(iso)
    }

    /// An instant in UTC with all six digits of its fraction, so that the texts sort as the instants do.
    pub fn instant(at: Timestamp) -> Self {
        let (mut iso, micros) = (Self::EMPTY, at.time.micros.unsigned_abs());
        iso.date(at.date).text("T").clock(micros / SECOND).text(".").number(micros % SECOND, 6).text("Z");
        iso
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }

    pub fn as_str(&self) -> &str {
        std::str::from_utf8(self.as_bytes()).unwrap_or_default()
    }

    #[inline]
    fn text(&mut self, text: &str) -> &mut Self {
        if let Some(room) = self.bytes.get_mut(self.len..self.len + text.len()) {
            room.copy_from_slice(text.as_bytes());
            self.len += text.len();
        }
        self
    }

    #[inline]
    fn number(&mut self, mut number: u64, width: usize) -> &mut Self {
        let width = width.max(number.checked_ilog10().map_or(1, |log| log as usize + 1));
        if let Some(room) = self.bytes.get_mut(self.len..self.len + width) {
            for digit in room.iter_mut().rev() {
                *digit = b'0' + (number % 10) as u8;
                number /= 10;
            }
            self.len += width;
        }
        self
    }

    fn minus(&mut self, negative: bool) -> &mut Self {
        if negative { self.text("-") } else { self }
    }

    fn date(&mut self, Date { year, month, day }: Date) -> &mut Self {
        let (sign, width) = match year {
            ..0 => ("-", 6),
            0..=9999 => ("", 4),
            _ => ("+", 6),
        };
        self.text(sign).number(year.unsigned_abs().into(), width);
        self.text("-").number(month.into(), 2).text("-").number(day.into(), 2)
    }

    fn time(&mut self, Time { micros }: Time) -> &mut Self {
        self.minus(micros < 0).clock(micros.unsigned_abs() / SECOND).fraction(micros.unsigned_abs() % SECOND)
    }

    fn clock(&mut self, seconds: u64) -> &mut Self {
        self.number(seconds / 3600, 2).text(":").number(seconds / 60 % 60, 2).text(":").number(seconds % 60, 2)
    }

    fn fraction(&mut self, mut micros: u64) -> &mut Self {
        if micros == 0 {
            return self;
        }
        let mut width = 6;
        while micros.is_multiple_of(10) {
            (micros, width) = (micros / 10, width - 1);
        }
        self.text(".").number(micros, width)
    }

    fn offset(&mut self, east: i32) -> &mut Self {
        let seconds = u64::from(east.unsigned_abs());
        self.text(if east < 0 { "-" } else { "+" }).number(seconds / 3600, 2).text(":").number(seconds / 60 % 60, 2);
        if seconds % 60 == 0 { self } else { self.text(":").number(seconds % 60, 2) }
    }

    /// Each part carries its own sign, because months, days and the rest may differ in theirs.
    fn interval(&mut self, Interval { months, days, micros }: Interval) -> &mut Self {
        self.text("P").part((months / 12).into(), "Y").part((months % 12).into(), "M").part(days.into(), "D");
        if micros == 0 {
            return if months == 0 && days == 0 { self.text("T0S") } else { self };
        }
        let (minutes, rest) = (micros / 60_000_000, micros.unsigned_abs() % (60 * SECOND));
        self.text("T").part(minutes / 60, "H").part(minutes % 60, "M");
        if rest == 0 { self } else { self.minus(micros < 0).number(rest / SECOND, 1).fraction(rest % SECOND).text("S") }
    }

    fn part(&mut self, count: i64, unit: &str) -> &mut Self {
        if count == 0 { self } else { self.minus(count < 0).number(count.unsigned_abs(), 1).text(unit) }
    }
}

macro_rules! display_as_iso {
    ($($name:ident),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(Iso::of(Value::$name(*self)).ok_or(fmt::Error)?.as_str())
            }
        }
    )*};
}

display_as_iso!(Date, Time, Timestamp, Interval);

#[cfg(test)]
mod tests {
    use super::*;

    fn date(year: i32, month: u8, day: u8) -> Date {
        Date { year, month, day }
    }

    #[test]
    fn dates_and_times_print_as_iso_8601() {
        let at = Timestamp { date: date(2024, 2, 29), time: Time { micros: 47_655_120_000 } };
        for (value, text) in [
            (Value::Date(date(0, 1, 1)), "0000-01-01"),
            (Value::Date(date(-43, 3, 15)), "-000043-03-15"),
            (Value::Date(date(10_000, 1, 1)), "+010000-01-01"),
            (Value::Date(date(5_874_897, 12, 31)), "+5874897-12-31"),
            (Value::Time(Time { micros: Time::DAY }), "24:00:00"),
            (Value::Time(Time { micros: 1 }), "00:00:00.000001"),
            (Value::TimeTz(at.time, 7200), "13:14:15.12+02:00"),
            (Value::TimeTz(at.time, -1815), "13:14:15.12-00:30:15"),
            (Value::Timestamp(at), "2024-02-29T13:14:15.12"),
            (Value::TimestampTz(at), "2024-02-29T13:14:15.12Z"),
        ] {
            assert_eq!(Iso::of(value).unwrap().as_str(), text);
        }
        assert_eq!(Iso::instant(at).as_str(), "2024-02-29T13:14:15.120000Z");
    }

    #[test]
    fn each_part_of_an_interval_keeps_its_sign() {
        for (months, days, micros, text) in [
            (0, 0, 0, "PT0S"),
            (12, 0, 0, "P1Y"),
            (14, 3, 14_706_789_000, "P1Y2M3DT4H5M6.789S"),
            (-14, 3, -14_706_000_000, "P-1Y-2M3DT-4H-5M-6S"),
            (0, 0, -500_000, "PT-0.5S"),
            (0, -1, 3_600_000_000, "P-1DT1H"),
            (i32::MIN, i32::MIN, i64::MIN, "P-178956970Y-8M-2147483648DT-2562047788H-54.775808S"),
        ] {
            assert_eq!(Interval { months, days, micros }.to_string(), text);
        }
    }

    #[test]
    fn day_counts_agree_with_another_calendar() {
        let epoch = jiff::civil::date(1970, 1, 1);
        for days in (-4_000_000..2_900_000).step_by(367) {
            let theirs = epoch + jiff::Span::new().days(days);
            let ours = date(theirs.year().into(), theirs.month() as u8, theirs.day() as u8);
            assert_eq!((Date::from_unix_days(days), ours.unix_days()), (Some(ours), days));
        }
    }

    #[test]
    fn the_whole_range_converts_without_overflow() {
        let first = Timestamp { date: date(i32::MIN, 1, 1), time: Time { micros: 0 } };
        let last = Timestamp { date: date(i32::MAX, 12, 31), time: Time { micros: Time::DAY - 1 } };
        let mut random = fastrand::Rng::with_seed(1);
        let (least, most) = (first.unix_micros(), last.unix_micros());
        for micros in (0..2000).map(|_| random.i128(least..most)).chain([least, -1, most]) {
            assert_eq!(Timestamp::from_unix_micros(micros).unwrap().unix_micros(), micros);
        }
        for micros in [i128::MIN, least - 1, most + 1, i128::MAX] {
            assert_eq!(Timestamp::from_unix_micros(micros), None);
        }
        assert_eq!((Date::from_unix_days(i64::MIN), Date::from_unix_days(i64::MAX)), (None, None));
    }
}
