//! The forms that typed rows and the protocols share, for values that JSON has no form of its own for.

use crate::change::{Array, Value};

/// The name of a float that is no number.
#[inline]
pub(crate) fn non_finite(number: f64) -> Option<&'static str> {
    match number {
        f64::INFINITY => Some("Infinity"),
        f64::NEG_INFINITY => Some("-Infinity"),
        _ => number.is_nan().then_some("NaN"),
    }
}

/// The lower bounds of an array that does not count from 1. Such an array is shown as an object of two fields.
#[derive(Clone, Copy)]
pub(crate) struct Shape<'a> {
    array: Array<'a>,
    /// How many dimensions the bounds cover. Arrays below that speak for themselves.
    pub depth: usize,
}

impl<'a> Shape<'a> {
    pub const BOUNDS: &'static str = "lower_bounds";
    pub const ELEMENTS: &'static str = "elements";

    /// None for an array that a plain list describes.
    pub fn of(array: Array<'a>) -> Option<Self> {
        if first_bounds(array).all(|bound| bound == 1) {
            return None;
        }
        let depth = if is_regular(array) { first_bounds(array).count() } else { 1 };
        Some(Self { array, depth })
    }

    pub fn lower_bounds(self) -> impl Iterator<Item = i32> + use<'a> {
        first_bounds(self.array).take(self.depth)
    }
}

fn as_array(value: Value<'_>) -> Option<Array<'_>> {
    if let Value::Array(array) = value { Some(array) } else { None }
}

/// The lower bound of the array, of its first element, and so on down.
fn first_bounds(array: Array<'_>) -> impl Iterator<Item = i32> {
    std::iter::successors(Some(array), |array| as_array(array.iter().next()?)).map(|array| array.lower_bound())
}

/// Whether the first elements' bounds hold for all. They need not where the element type is itself an array.
fn is_regular(array: Array<'_>) -> bool {
    let Some(first) = array.iter().next().and_then(as_array) else { return true };
    let is_alike = |other| first_bounds(other).eq(first_bounds(first)) && is_regular(other);
    array.iter().all(|element| as_array(element).is_some_and(is_alike))
}
