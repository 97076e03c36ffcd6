//! Builds an op from a name and named numbers, as the C API gives them.

use super::{CONSTRUCTORS, Group, Op, map};
use crate::formats::DType;

/// The error is a message for the caller.
pub(super) type Parsed<T> = Result<T, String>;

/// A name, and the function that reads the parameters of the op that it stands for. The comment lines above a
/// module's constructors that start with `|` are its rows of the table in docs/reference/c-api.md.
pub(super) type Constructor<T = Op> = (&'static str, fn(&mut Params) -> Parsed<T>);

impl Op {
    /// The op of this name, which must use all of `params`.
    #[doc(hidden)]
    pub fn named(name: &str, mut params: Params) -> Result<Self, String> {
        let op = match CONSTRUCTORS.iter().copied().flatten().find(|(known, _)| *known == name) {
            Some((_, read)) => read(&mut params)?,
            None => map::named(name, &mut params)?
                .ok_or_else(|| format!("there is no such op; there are {}", Self::names().join(", ")))?,
        };
        params.finish().map(|()| op)
    }

    /// Every name that [`Self::named`] takes, except the unary functions with the prefix `gated_`.
    #[doc(hidden)]
    pub fn names() -> Vec<String> {
        CONSTRUCTORS.iter().copied().flatten().map(|&(name, _)| name.into()).chain(map::names()).collect()
    }
}

/// A type that a parameter's number may stand for.
pub(super) trait Number: Sized {
    /// Describes the valid numbers, for an error message.
    fn allowed() -> String;

    fn of(number: f64) -> Option<Self>;
}

macro_rules! numbers {
    ($($type:ty: $allowed:expr, $of:expr;)*) => {$(
        impl Number for $type {
            fn allowed() -> String {
                $allowed.into()
            }

            fn of(number: f64) -> Option<Self> {
                let of: fn(f64) -> Option<Self> = $of;
                of(number)
            }
        }
    )*};
}

numbers! {
    f32: "a number", |number| (!number.is_nan()).then_some(number as f32);
    bool: "0 or 1", |number| whole::<u8>(number).filter(|&flag| flag < 2).map(|flag| flag == 1);
    u16: format!("a whole number from 0 to {}", u16::MAX), whole;
    u32: format!("a whole number from 0 to {}", u32::MAX), whole;
    i32: "a whole number that fits 32 bits", whole;
    usize: "a whole number from 0 to 2^53", whole;
    DType: "a gyre_type", |number| DType::ALL.iter().copied().find(|dtype| f64::from(dtype.id()) == number);
    Group: "1, 4, 16, 64 or 256", |number| Group::new(whole(number)?).ok();
}

fn whole<T: TryFrom<i64>>(number: f64) -> Option<T> {
    let is_exact = number.fract() == 0.0 && number.abs() <= (1_u64 << f64::MANTISSA_DIGITS) as f64;
    T::try_from(number as i64).ok().filter(|_| is_exact)
}

/// The parameters of one node. It notes the names that the op asks for, so that no other goes unnoticed.
pub struct Params<'a> {
    given: Vec<(&'a str, f64)>,
    asked: Vec<&'static str>,
}

impl<'a> Params<'a> {
    /// A list is given as several numbers of one name.
    pub fn new(given: Vec<(&'a str, f64)>) -> Self {
        Self { given, asked: Vec::new() }
    }

    pub(super) fn required<T: Number>(&mut self, name: &'static str) -> Parsed<T> {
        self.optional(name)?.ok_or_else(|| format!("the parameter `{name}` is missing"))
    }

    pub(super) fn optional<T: Number>(&mut self, name: &'static str) -> Parsed<Option<T>> {
        Ok(self.items(name, 1)?.pop())
    }

    pub(super) fn or<T: Number>(&mut self, name: &'static str, default: T) -> Parsed<T> {
        Ok(self.optional(name)?.unwrap_or(default))
    }

    pub(super) fn flag(&mut self, name: &'static str) -> Parsed<bool> {
        self.or(name, false)
    }

    /// A list, whose missing last items are `default`.
    pub(super) fn list<T: Number + Copy, const N: usize>(
        &mut self,
        name: &'static str,
        default: T,
    ) -> Parsed<[T; N]> {
        let items = self.items(name, N)?;
        Ok(std::array::from_fn(|index| items.get(index).copied().unwrap_or(default)))
    }

    /// Fails if a parameter was given that the op never asked for.
    fn finish(self) -> Parsed<()> {
        let Some((name, _)) = self.given.iter().find(|(name, _)| !self.asked.contains(name)) else {
            return Ok(());
        };
        let known = if self.asked.is_empty() { "none".into() } else { self.asked.join(", ") };
        Err(format!("there is no parameter `{name}`; the op has {known}"))
    }

    fn items<T: Number>(&mut self, name: &'static str, limit: usize) -> Parsed<Vec<T>> {
        self.asked.push(name);
        let numbers = self.given.iter().filter(|&&(given, _)| given == name).map(|&(_, number)| number);
        let count = numbers.clone().count();
        if count > limit {
            return Err(format!("`{name}` is given {count} times, and the limit is {limit}"));
        }
        let wrong = |number| format!("`{name}` must be {}, not {number}", T::allowed());
        numbers.map(|number| T::of(number).ok_or_else(|| wrong(number))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Function, Unary};

    fn read(name: &str, params: &[(&str, f64)]) -> Result<Op, String> {
        Op::named(name, Params::new(params.to_vec()))
    }

    #[test]
    fn functions_are_named_plain_gated_and_split() {
        assert_eq!(read("gelu_quick", &[]), Ok(Op::Map(Function::Unary(Unary::GeluQuick))));
        assert_eq!(read("gated_silu", &[]), Ok(Op::Map(Function::SWIGLU)));
        let halves = Op::MapHalves { function: Function::SWIGLU, swapped: true };
        assert_eq!(read("gated_silu", &[("swapped", 1.0), ("halves", 1.0)]), Ok(halves));
        assert_eq!(
            read("silu", &[("halves", 1.0)]).unwrap_err(),
            "there is no parameter `halves`; the op has none"
        );
    }

    #[test]
    fn numbers_are_never_rounded_wrapped_or_dropped() {
        assert_eq!(read("repeat", &[("shape", 6.0), ("shape", 2.0)]), Ok(Op::Repeat { shape: [6, 2, 1, 1] }));
        for axis in [-1.0, 0.5, 1e30, f64::NAN, f64::INFINITY] {
            assert!(
                read("concat", &[("axis", axis)]).unwrap_err().contains("must be a whole number"),
                "{axis}"
            );
        }
        assert!(read("concat", &[("axis", 0.0); 2]).unwrap_err().contains("given 2 times"));
        assert!(read("rope_vision", &[("sections", 65536.0)]).unwrap_err().contains("from 0 to 65535"));
        assert!(read("argsort", &[("descending", 2.0)]).unwrap_err().contains("must be 0 or 1"));
    }
}
