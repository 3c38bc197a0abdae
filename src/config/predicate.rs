//! The SQL conditions of event filters: comparisons of columns and constants, with SQL's three truth values.

use std::cmp::Ordering;
use std::iter::Peekable;

use num_bigint::BigInt;
use wildmatch::WildMatchPattern;

use super::lexer::{Quoting, Token, tokens};
use crate::change::{Table, Value};
use crate::error::{Error, Result};

/// Bounds the recursion in parsing and in evaluating.
const MAX_DEPTH: usize = 200;
const SYNTAX: &str = "use columns, 'text', numbers, + - * %, comparisons, AND, OR, NOT, IS NULL, IN, BETWEEN and LIKE";

#[derive(Clone, Debug)]
pub(super) enum Predicate {
    Constant(Scalar),
    /// By its index in the table.
    Column(usize),
    Not(Box<Self>),
    IsNull(Box<Self>),
    Like(Box<Self>, WildMatchPattern<'%', '_'>),
    In(Box<Self>, Vec<Self>),
    Binary(Box<Self>, &'static str, Box<Self>),
}

#[derive(Clone, Debug)]
pub(super) enum Scalar {
    Null,
    /// Its digits, and how many of them follow the point. Truth is 1.
    Number(BigInt, u32),
    Text(String),
    /// Microseconds since 1970.
    Moment(i128),
    /// Microseconds since midnight.
    Clock(i64),
}

/// Why a condition has no answer for a row.
pub(super) enum Doubt {
    /// The source left this column out.
    Unsent(usize),
    Incomparable(String),
}

/// The operators, from the loosest to the tightest.
const LEVELS: [&[&str]; 5] = [&["OR"], &["AND"], &["=", "<>", "!=", "<", "<=", ">", ">="], &["+", "-"], &["*", "%"]];
const COMPARISON: usize = 2;

struct Parser<'a, I: Iterator<Item = Token<'a>>> {
    tokens: Peekable<I>,
    table: Option<&'a Table>,
    depth: usize,
}

impl Predicate {
    /// Without a table, only the syntax is checked.
    pub fn parse(text: &str, table: Option<&Table>) -> Result<Self> {
        let tokens = tokens(text, Quoting { ansi_quotes: true, backslash_escapes: false }).peekable();
        let mut parser = Parser { tokens, table, depth: 0 };
        let parsed =
            parser.level(0).and_then(|all| parser.tokens.next().map_or(Ok(all), |it| Err(unexpected(Some(it)))));
        parsed.map_err(|error| error.about(&format!("the event filter {text:?}")))
    }

    /// `row` gives the value of the column at an index.
    pub fn holds<'v>(&self, row: &dyn Fn(usize) -> Value<'v>) -> Result<bool, Doubt> {
        Ok(self.value(row)?.truth()? == Some(true))
    }

    fn value<'v>(&self, row: &dyn Fn(usize) -> Value<'v>) -> Result<Scalar, Doubt> {
        let truth = match self {
            Self::Constant(constant) => return Ok(constant.clone()),
            Self::Column(index) if !row(*index).was_sent() => return Err(Doubt::Unsent(*index)),
            Self::Column(index) => return Scalar::of(row(*index)),
            Self::Not(inner) => inner.value(row)?.truth()?.map(|truth| !truth),
            Self::IsNull(inner) => Some(match **inner {
                Self::Column(index) if row(index).was_sent() => row(index) == Value::Null,
                _ => matches!(inner.value(row)?, Scalar::Null),
            }),
            Self::Like(inner, pattern) => match inner.value(row)? {
                Scalar::Null => None,
                Scalar::Text(text) => Some(pattern.matches(&text)),
                _ => return Err(Doubt::Incomparable("LIKE needs text".to_owned())),
            },
            Self::In(inner, options) => {
                let (value, mut found) = (inner.value(row)?, Some(false));
                for option in options {
                    match value.compare(&option.value(row)?)? {
                        Some(Ordering::Equal) => return Ok(Scalar::from(true)),
                        order => found = order.and(found),
                    }
                }
                found
            }
            Self::Binary(left, operator @ ("AND" | "OR"), right) => {
                let (decisive, left) = (Some(*operator == "OR"), left.value(row)?.truth()?);
                match if left == decisive { left } else { right.value(row)?.truth()? } {
                    right if right == decisive => right,
                    right => left.and(right),
                }
            }
            Self::Binary(left, operator @ ("+" | "-" | "*" | "%"), right) => {
                let Some((a, b, scale)) = left.value(row)?.aligned(&right.value(row)?)? else {
                    return Ok(Scalar::Null);
                };
                return Ok(match *operator {
                    "+" => Scalar::Number(a + b, scale),
                    "-" => Scalar::Number(a - b, scale),
                    "*" => Scalar::Number(a * b, scale.saturating_mul(2)),
                    _ if b == BigInt::ZERO => Scalar::Null,
                    _ => Scalar::Number(a % b, scale),
                });
            }
            Self::Binary(left, operator, right) => {
                left.value(row)?.compare(&right.value(row)?)?.map(|order| match order {
                    Ordering::Less => matches!(*operator, "<" | "<=" | "<>" | "!="),
                    Ordering::Equal => matches!(*operator, "=" | "<=" | ">="),
                    Ordering::Greater => matches!(*operator, ">" | ">=" | "<>" | "!="),
                })
            }
        };
        Ok(truth.map_or(Scalar::Null, Scalar::from))
    }
}

impl From<bool> for Scalar {
    fn from(truth: bool) -> Self {
        Self::Number(u8::from(truth).into(), 0)
    }
}

impl Scalar {
    fn of(value: Value<'_>) -> Result<Self, Doubt> {
        let number = |text: &str| Self::number(text).unwrap_or(Self::Null);
        Ok(match value {
            Value::Null => Self::Null,
            Value::Bool(truth) => truth.into(),
            Value::Int(it) => Self::Number(it.into(), 0),
            Value::UInt(it) => Self::Number(it.into(), 0),
            Value::Float32(it) => number(&it.to_string()),
            Value::Float64(it) => number(&it.to_string()),
            Value::Decimal(text) => number(text),
            Value::Text(text) | Value::Json(text) => Self::Text(text.to_owned()),
            Value::Date(date) => Self::Moment(i128::from(date.unix_days()) * i128::from(crate::change::Time::DAY)),
            Value::Timestamp(at) | Value::TimestampTz(at) => Self::Moment(at.unix_micros()),
            Value::Infinity => Self::Moment(i128::MAX),
            Value::NegInfinity => Self::Moment(i128::MIN),
            Value::Time(time) => Self::Clock(time.micros),
            _ => return Err(Doubt::Incomparable("only numbers, text, dates and times can be compared".to_owned())),
        })
    }

    fn number(text: &str) -> Option<Self> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let digits = [whole, fraction].concat();
        Some(Self::Number(digits.parse().ok().filter(|_| !digits.contains('_'))?, fraction.len().try_into().ok()?))
    }

    fn truth(&self) -> Result<Option<bool>, Doubt> {
        Ok(self.compare(&false.into())?.map(Ordering::is_ne))
    }

    /// Text as a value of the same kind as `other`.
    fn like(&self, other: &Self) -> Result<Self, Doubt> {
        let Self::Text(text) = self else { return Ok(self.clone()) };
        let moment = || {
            let civil = || text.parse::<jiff::civil::DateTime>().ok()?.to_zoned(jiff::tz::TimeZone::UTC).ok();
            text.parse::<jiff::Timestamp>().ok().or_else(|| Some(civil()?.timestamp()))
        };
        let clock = || {
            text.parse::<jiff::civil::Time>().ok()?.duration_since(jiff::civil::Time::MIN).as_micros().try_into().ok()
        };
        let (read, kind) = match other {
            Self::Null | Self::Text(_) => return Ok(self.clone()),
            Self::Number(..) => (Self::number(text.trim()), "a number"),
            Self::Moment(_) => (moment().map(|at| Self::Moment(at.as_microsecond().into())), "a date"),
            Self::Clock(_) => (clock().map(Self::Clock), "a time"),
        };
        read.ok_or_else(|| Doubt::Incomparable(format!("text that is not {kind} is compared with one")))
    }

    /// Two numbers with the same scale, and that scale. None if either is NULL.
    fn aligned(&self, other: &Self) -> Result<Option<(BigInt, BigInt, u32)>, Doubt> {
        match (self.like(other)?, other.like(self)?) {
            (Self::Null, _) | (_, Self::Null) => Ok(None),
            (Self::Number(a, left), Self::Number(b, right)) => {
                let scale = left.max(right);
                Ok(Some((a * BigInt::from(10).pow(scale - left), b * BigInt::from(10).pow(scale - right), scale)))
            }
            _ => Err(Doubt::Incomparable("it mixes values of different kinds".to_owned())),
        }
    }

    fn compare(&self, other: &Self) -> Result<Option<Ordering>, Doubt> {
        Ok(match (self.like(other)?, other.like(self)?) {
            (Self::Text(a), Self::Text(b)) => Some(a.cmp(&b)),
            (Self::Moment(a), Self::Moment(b)) => Some(a.cmp(&b)),
            (Self::Clock(a), Self::Clock(b)) => Some(a.cmp(&b)),
            (a, b) => a.aligned(&b)?.map(|(a, b, _)| a.cmp(&b)),
        })
    }
}

fn unexpected(token: Option<Token<'_>>) -> Error {
    let cause = match token {
        None => "it ends too soon".to_owned(),
        Some(Token::Unclosed) => "a quote is not closed".to_owned(),
        Some(Token::Word(text) | Token::Symbol(text)) => format!("{text} cannot stand there"),
        Some(Token::Name(text) | Token::Text(text)) => format!("{text:?} cannot stand there"),
    };
    Error::config(cause, SYNTAX)
}

impl<'a, I: Iterator<Item = Token<'a>>> Parser<'a, I> {
    fn take(&mut self, word: &str) -> bool {
        self.tokens.next_if(|token| token.is(word)).is_some()
    }

    fn expect(&mut self, word: &str) -> Result<()> {
        if self.take(word) { Ok(()) } else { Err(unexpected(self.tokens.next())) }
    }

    /// Counts one more operator on the way to a leaf.
    fn deepen(&mut self) -> Result<()> {
        self.depth += 1;
        let too_long = || Error::config(format!("it has more than {MAX_DEPTH} operators"), "use IN for a long list");
        if self.depth > MAX_DEPTH { Err(too_long()) } else { Ok(()) }
    }

    fn level(&mut self, level: usize) -> Result<Predicate> {
        let Some(operators) = LEVELS.get(level) else { return self.operand() };
        if level == COMPARISON && self.take("NOT") {
            self.deepen()?;
            return Ok(Predicate::Not(self.level(level)?.into()));
        }
        let mut left = self.level(level + 1)?;
        while let Some(operator) = operators.iter().find(|operator| self.take(operator)) {
            self.deepen()?;
            left = Predicate::Binary(left.into(), operator, self.level(level + 1)?.into());
        }
        if level == COMPARISON { self.test(left) } else { Ok(left) }
    }

    /// `IS NULL`, `IN`, `BETWEEN` or `LIKE`, if one follows.
    fn test(&mut self, subject: Predicate) -> Result<Predicate> {
        let (is, negated) = (self.take("IS"), self.take("NOT"));
        let test = if is {
            self.expect("NULL")?;
            Predicate::IsNull(subject.into())
        } else if self.take("IN") {
            self.expect("(")?;
            let mut options = vec![self.level(COMPARISON + 1)?];
            while self.take(",") {
                options.push(self.level(COMPARISON + 1)?);
            }
            self.expect(")")?;
            Predicate::In(subject.into(), options)
        } else if self.take("BETWEEN") {
            let Predicate::Column(_) = subject else { return Err(Error::config("BETWEEN needs a column", SYNTAX)) };
            let above = Predicate::Binary(subject.clone().into(), ">=", self.level(COMPARISON + 1)?.into());
            self.expect("AND")?;
            let below = Predicate::Binary(subject.into(), "<=", self.level(COMPARISON + 1)?.into());
            Predicate::Binary(above.into(), "AND", below.into())
        } else if self.take("LIKE") {
            match self.tokens.next() {
                Some(Token::Text(pattern)) if !pattern.contains('\\') => {
                    Predicate::Like(subject.into(), WildMatchPattern::new(&pattern))
                }
                _ => return Err(Error::config("LIKE needs a pattern in single quotes, without a backslash", SYNTAX)),
            }
        } else {
            return if negated { Err(unexpected(self.tokens.next())) } else { Ok(subject) };
        };
        Ok(if negated { Predicate::Not(test.into()) } else { test })
    }

    fn operand(&mut self) -> Result<Predicate> {
        let constant = match self.tokens.next().ok_or_else(|| unexpected(None))? {
            Token::Symbol("(") => {
                self.deepen()?;
                return self.level(0).and_then(|inner| self.expect(")").map(|()| inner));
            }
            Token::Symbol("-") => match self.tokens.next() {
                Some(Token::Word(digits)) if let Some(number) = Scalar::number(&format!("-{digits}")) => number,
                other => return Err(unexpected(other)),
            },
            Token::Text(text) => Scalar::Text(text),
            token if token.is("NULL") => Scalar::Null,
            token if token.is("TRUE") || token.is("FALSE") => token.is("TRUE").into(),
            Token::Word(digits) if let Some(number) = Scalar::number(digits) => number,
            token => {
                let Some(name) = token.name() else { return Err(unexpected(Some(token))) };
                if self.take("(") {
                    return Err(Error::config(format!("it calls the function {name}"), SYNTAX));
                }
                let Some(table) = self.table else { return Ok(Predicate::Column(0)) };
                let columns: Vec<_> = table.columns.iter().map(|column| &*column.name).collect();
                let unknown = || super::unknown(&format!("column of {table}:"), name, &columns);
                return table.find(name).map(Predicate::Column).ok_or_else(unknown);
            }
        };
        Ok(Predicate::Constant(constant))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::{Column, Date, TableId, TableName, Type};

    fn holds(text: &str) -> Result<Option<bool>> {
        let columns = ["id", "Price", "name", "day", "none", "unsent"].map(|name| Column::new(name, Type::Other));
        let day = Value::Date(Date { year: 2024, month: 2, day: 29 });
        let row =
            [Value::UInt(u64::MAX), Value::Decimal("19.90"), Value::Text("it's"), day, Value::Null, Value::Absent];
        let table = Table::new(TableId(1), TableName::new("s", "t"), columns);
        Ok(Predicate::parse(text, Some(&table))?.holds(&|index| row[index]).ok())
    }

    #[test]
    fn conditions_mean_what_they_do_in_sql() {
        for text in [
            "id > 18446744073709551614 and id % 10 = 5",
            "price = 19.9 AND `Price` * 2 - 0.8 = '39' AND \"Price\" BETWEEN -1 AND 20",
            "name = 'it''s' AND name LIKE 'i_''%' AND name NOT IN ('x', 'IT''S')",
            "day >= '2024-02-29' AND day < '2024-02-29 00:00:01' AND day > '2024-02-29T00:00+01'",
            "none IS NULL AND NOT id IS NULL AND (none = 1 OR true)",
            "1 = 1 OR unsent = 1",
            "NOT (none = 1 AND 1 = 2)",
        ] {
            assert_eq!(holds(text), Ok(Some(true)), "{text}");
        }
        for text in ["none = none", "NOT none = 1", "1 NOT IN (2, none)", "1 = 1 AND 2 = 2 AND 3 <> 3", "id % 0 = 0"] {
            assert_eq!(holds(text), Ok(Some(false)), "{text}");
        }
        assert_eq!([holds("unsent = 1"), holds("unsent IS NULL"), holds("name > 1")], [Ok(None), Ok(None), Ok(None)]);
    }

    #[test]
    fn mistakes_are_named() {
        let deep = "(".repeat(100_000);
        for (text, words) in [
            ("nme = 'x'", "did you mean \"name\""),
            ("lower(name) = 'x'", "function lower"),
            ("id = ", "ends too soon"),
            ("id = 1 1", "1 cannot stand there"),
            ("name = 'x", "not closed"),
            (&deep, "more than 200"),
        ] {
            assert!(holds(text).unwrap_err().to_string().contains(words), "{text}");
        }
    }
}
