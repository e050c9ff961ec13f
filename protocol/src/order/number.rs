//! One exact order for 32- and 64-bit integers, doubles and Decimal128.
//!
//! A number is written as the greatest double not above it, then, only if it isn't that double,
//! its own decimal digits. NaN is below everything.

use std::cmp::Ordering;

const MAX_DIGITS: u32 = 34;

/// A Decimal128, unpacked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Decimal {
    NaN,
    Infinite { negative: bool },
    Finite { negative: bool, coefficient: u128, exponent: i32 },
}

impl Decimal {
    pub(crate) fn read(bytes: &[u8]) -> Decimal {
        let bits = bytes.first_chunk().map_or(0, |word| u128::from_le_bytes(*word));
        let negative = bits >> 127 == 1;
        match (bits >> 122) & 0x1f {
            0x1f => Decimal::NaN,
            0x1e => Decimal::Infinite { negative },
            // IEEE 754 reads a coefficient of more than 34 digits as zero.
            0x18.. => Decimal::Finite { negative, coefficient: 0, exponent: 0 },
            _ => Decimal::Finite {
                negative,
                coefficient: Some(bits & ((1 << 113) - 1))
                    .filter(|&c| c < 10u128.pow(MAX_DIGITS))
                    .unwrap_or(0),
                exponent: ((bits >> 113) & 0x3fff) as i32 - 6176,
            },
        }
    }

    pub(crate) fn to_f64(self) -> f64 {
        let (negative, magnitude) = match self {
            Decimal::NaN => return f64::NAN,
            Decimal::Infinite { negative } => (negative, f64::INFINITY),
            Decimal::Finite { negative, coefficient, exponent } => {
                (negative, format!("{coefficient}e{exponent}").parse().expect("digits and an exponent"))
            }
        };
        if negative { -magnitude } else { magnitude }
    }

    /// Rounds half to even and saturates; NaN is 0.
    pub(crate) fn round(self) -> i64 {
        let (negative, magnitude) = match self {
            Decimal::NaN | Decimal::Finite { coefficient: 0, .. } => return 0,
            Decimal::Infinite { negative } => (negative, u128::MAX),
            Decimal::Finite { negative, coefficient, exponent } => {
                let magnitude = match 10u128.checked_pow(exponent.unsigned_abs()) {
                    scale if exponent >= 0 => coefficient.saturating_mul(scale.unwrap_or(u128::MAX)),
                    None => 0,
                    Some(scale) => {
                        let (whole, twice_rest) = (coefficient / scale, coefficient % scale * 2);
                        whole + u128::from(twice_rest > scale || (twice_rest == scale && whole % 2 == 1))
                    }
                };
                (negative, magnitude)
            }
        };
        let magnitude = i128::try_from(magnitude).unwrap_or(i128::MAX);
        (if negative { -magnitude } else { magnitude }).clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }
}

pub(super) fn double(number: f64, out: &mut Vec<u8>) {
    floor(number, out);
    out.push(0);
}

pub(super) fn integer(number: i64, out: &mut Vec<u8>) {
    let near = number as f64;
    let error = (near as i128).cmp(&number.into());
    with_digits(near, error, number < 0, || normalised(number.unsigned_abs().into(), 0), out);
}

pub(super) fn decimal(number: Decimal, out: &mut Vec<u8>) {
    let near = number.to_f64();
    let Decimal::Finite { negative, coefficient: coefficient @ 1.., exponent } = number else {
        return double(near, out);
    };
    let digits = normalised(coefficient, exponent);
    let error = compare_magnitude(near.abs(), digits);
    with_digits(near, if negative { error.reverse() } else { error }, negative, || digits, out);
}

/// `error` is how `near` compares with the number itself.
fn with_digits(
    near: f64,
    error: Ordering,
    negative: bool,
    digits: impl Fn() -> (i32, u128),
    out: &mut Vec<u8>,
) {
    if error.is_eq() {
        return double(near, out);
    }
    floor(if error.is_gt() { near.next_down() } else { near }, out);
    out.push(1);
    let (exponent, coefficient) = digits();
    let flip = if negative { 0xff } else { 0 };
    let exponent = ((exponent + 0x8000) as u16).to_be_bytes();
    out.extend(exponent.into_iter().chain(coefficient.to_be_bytes()).map(|byte| byte ^ flip));
}

fn floor(number: f64, out: &mut Vec<u8>) {
    // Adding zero turns -0.0 into 0.0.
    let bits = (number + 0.0).to_bits();
    let ordered = match bits >> 63 {
        _ if number.is_nan() => 0,
        1 => !bits,
        _ => bits | 1 << 63,
    };
    out.extend_from_slice(&ordered.to_be_bytes());
}

/// The power of ten of the leading digit, and the coefficient widened to 34 digits.
fn normalised(coefficient: u128, exponent: i32) -> (i32, u128) {
    let leading = coefficient.ilog10();
    (exponent + leading as i32, coefficient * 10u128.pow(MAX_DIGITS - 1 - leading))
}

fn compare_magnitude(double: f64, digits: (i32, u128)) -> Ordering {
    if double == 0.0 {
        return Ordering::Less;
    }
    // No double has more than 767 significant digits, so this prints it exactly.
    let exact = format!("{double:.767e}");
    let Some((mantissa, exponent)) = exact.split_once('e') else { return Ordering::Greater };
    let mut figures = mantissa.bytes().filter(u8::is_ascii_digit).map(|digit| u128::from(digit - b'0'));
    let head = figures.by_ref().take(MAX_DIGITS as usize).fold(0, |sum, digit| sum * 10 + digit);
    let rest = if figures.any(|digit| digit > 0) { Ordering::Greater } else { Ordering::Equal };
    (exponent.parse().expect("printed above"), head).cmp(&digits).then(rest)
}
