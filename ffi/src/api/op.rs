//! The ops by name. Each op's definition in `gyre_ops` lists its names, so a new op changes neither this file nor
//! the header.

use gyre::Op;

use super::params::Params;
use super::status::{Outcome, invalid};

/// The op of this name, which must use all of `params`.
pub(super) fn named(name: &str, params: Params) -> Outcome<Op> {
    Op::named(name, params).map_err(invalid)
}

#[cfg(test)]
mod tests {
    use gyre::{Function, Unary};

    use super::*;

    fn read(name: &str, params: &[(&str, f64)]) -> Result<Op, String> {
        named(name, Params::new(params.to_vec())).map_err(|failure| failure.message)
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
