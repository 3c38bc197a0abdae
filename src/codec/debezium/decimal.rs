//! Exact numbers as Kafka Connect holds them: the unscaled integer in big-endian two's complement, in base64.

use num_bigint::{BigInt, Sign};

use crate::codec::scalar::Put;

/// The most digits that always fit an `i128`.
const SMALL_DIGITS: usize = 38;

/// Writes a number at its column's scale. Without one, or where it would round, the number brings its own.
/// What is no number stays a string. Gives whether it took the form that was asked for.
#[inline]
pub(super) fn write(out: &mut Vec<u8>, text: &str, scale: Option<i16>) -> bool {
    let Some(number) = Decimal::parse(text) else {
        out.string(text);
        return false;
    };
    let scaled = scale.and_then(|scale| number.at_scale(scale));
    match scaled {
        Some(number) => number.write_unscaled(out),
        None => number.write_unscaled(out.raw(r#"{"scale":"#).int(number.fraction.len()).raw(r#","value":"#)).raw("}"),
    };
    scaled.is_some() == scale.is_some()
}

#[derive(Clone, Copy)]
struct Decimal<'a> {
    negative: bool,
    whole: &'a [u8],
    fraction: &'a [u8],
    /// The zeros that follow the fraction.
    padding: usize,
}

impl<'a> Decimal<'a> {
    #[inline]
    fn parse(text: &'a str) -> Option<Self> {
        let digits = text.strip_prefix('-').unwrap_or(text).as_bytes();
        let (whole, rest) = digits.split_at(digits.iter().take_while(|byte| byte.is_ascii_digit()).count());
        let fraction = if rest.is_empty() { rest } else { rest.strip_prefix(b".")? };
        let is_number = !digits.is_empty() && fraction.iter().all(u8::is_ascii_digit);
        is_number.then_some(Self { negative: digits.len() < text.len(), whole, fraction, padding: 0 })
    }

    /// The same number with `scale` digits after the point, if only zeros are cut.
    #[inline]
    fn at_scale(self, scale: i16) -> Option<Self> {
        let (places, tens) = (usize::from(scale.max(0).unsigned_abs()), usize::from(scale.min(0).unsigned_abs()));
        let (whole, cut_whole) = self.whole.split_at(self.whole.len().saturating_sub(tens));
        let (fraction, cut_fraction) = self.fraction.split_at(places.min(self.fraction.len()));
        let is_exact = cut_whole.iter().chain(cut_fraction).all(|&digit| digit == b'0');
        is_exact.then_some(Self { whole, fraction, padding: places - fraction.len(), ..self })
    }

    #[inline]
    fn write_unscaled(self, out: &mut Vec<u8>) -> &mut Vec<u8> {
        let whole = if self.whole == b"0" { &[] } else { self.whole };
        let digits = whole.iter().chain(self.fraction).map(|digit| digit - b'0');
        let digits = digits.chain(std::iter::repeat_n(0, self.padding));
        if whole.len() + self.fraction.len() + self.padding > SMALL_DIGITS {
            let sign = if self.negative { Sign::Minus } else { Sign::Plus };
            let number = BigInt::from_radix_be(sign, &digits.collect::<Vec<_>>(), 10).unwrap_or_default();
            return out.base64(&number.to_signed_bytes_be());
        }
        let magnitude = digits.fold(0, |number: i128, digit| number * 10 + i128::from(digit));
        let number = if self.negative { -magnitude } else { magnitude };
        // One of the leading bits must stay, as the sign.
        let sign_bits = if number < 0 { number.leading_ones() } else { number.leading_zeros() };
        out.base64(&number.to_be_bytes()[(sign_bits as usize - 1) / 8..])
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};

    use super::*;

    fn encoded(text: &str, scale: Option<i16>) -> String {
        let mut out = Vec::new();
        write(&mut out, text, scale);
        String::from_utf8(out).unwrap()
    }

    fn unscaled(digits: &str) -> String {
        format!("{:?}", BASE64_STANDARD.encode(digits.parse::<BigInt>().unwrap().to_signed_bytes_be()))
    }

    #[test]
    fn a_number_takes_its_columns_scale_unless_that_would_round_it() {
        for (text, scale, digits) in
            [("0", 2, "0"), ("1.5", 3, "1500"), ("-1.280", 2, "-128"), ("1.28", 2, "128"), ("12300", -2, "123")]
        {
            assert_eq!(encoded(text, Some(scale)), unscaled(digits));
        }
        assert_eq!(encoded("0", Some(-3)), unscaled("0"));
        assert_eq!(encoded("1.234", Some(2)), format!(r#"{{"scale":3,"value":{}}}"#, unscaled("1234")));
        assert_eq!(encoded("NaN", Some(2)), r#""NaN""#);
        assert_eq!(encoded("-Infinity", None), r#""-Infinity""#);
    }

    #[test]
    fn numbers_of_any_length_keep_every_digit() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let sign = if random.bool() { "-" } else { "" };
            let [whole, fraction] = [(); 2].map(|()| (0..random.usize(1..30)).map(|_| random.digit(10)).collect());
            let (whole, fraction): (String, String) = (whole, fraction);
            let (text, value) = (format!("{sign}{whole}.{fraction}"), unscaled(&format!("{sign}{whole}{fraction}")));
            assert_eq!(encoded(&text, Some(fraction.len() as i16)), value);
            assert_eq!(encoded(&text, None), format!(r#"{{"scale":{},"value":{value}}}"#, fraction.len()));
        }
    }
}
