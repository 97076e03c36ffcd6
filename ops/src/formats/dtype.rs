//! Element types.

use std::fmt;

use bytemuck::{Pod, pod_read_unaligned};
use half::{bf16, f16};

use super::fp8::{E4m3, E5m2};
use super::{Block, SUB_BLOCK_VALUES};

/// Declares [`DType`] and its lists from the scalar types and the table of block formats.
macro_rules! types {
    (
        $(#[$scalar_doc:meta] $scalar:ident($scalar_id:literal, $scalar_name:literal, $value:ty),)*;
        $(#[$doc:meta] $block:ident($id:literal, $name:literal, $layout:ident, $bytes:literal),)*
    ) => {
        /// How a tensor stores its values: one by one, or in blocks that share a scale.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        #[allow(non_camel_case_types, reason = "the names are ggml's")]
        pub enum DType {
            $(#[$scalar_doc] $scalar,)*
            $(#[$doc] $block,)*
        }

        $(const _: () = assert!(size_of::<super::$layout>() == $bytes);)*

        impl DType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$scalar,)* $(Self::$block,)*];

            /// The block types.
            pub const BLOCKS: &[Self] = &[$(Self::$block,)*];

            const fn storage(self) -> Storage {
                match self {
                    $(Self::$scalar => Storage::scalar::<$value>($scalar_id, $scalar_name),)*
                    $(Self::$block => Storage::block::<super::$layout>($id, $name),)*
                }
            }
        }
    };
    ($($blocks:tt)*) => {
        types! {
            /// IEEE single precision.
            F32(1, "f32", f32),
            /// IEEE half precision.
            F16(2, "f16", f16),
            /// The upper half of an `F32`.
            BF16(3, "bf16", bf16),
            /// A signed byte.
            I8(4, "i8", i8),
            /// An unsigned byte.
            U8(5, "u8", u8),
            /// A signed 32-bit integer.
            I32(6, "i32", i32),
            /// A signed 64-bit integer.
            I64(7, "i64", i64),
            /// A float of a byte, with four bits of exponent. Weights and caches may have it.
            F8_E4M3(21, "f8_e4m3", E4m3),
            /// The same with five bits of exponent. Weights may have it, but nothing is cast to it.
            F8_E5M2(22, "f8_e5m2", E5m2),
            /// A signed 16-bit integer. It can only be copied.
            I16(35, "i16", i16),
            ; $($blocks)*
        }
    };
}

crate::block_formats!(types);

struct Storage {
    id: u32,
    f16_scales: &'static [usize],
    name: &'static str,
    values: usize,
    bytes: usize,
    alignment: usize,
    decode: fn(&[u8], &mut [f32]),
}

/// A type that is stored value by value.
trait Scalar: Pod {
    fn to_f32(self) -> f32;
}

macro_rules! scalars {
    (cast: $($cast:ty),*; widened: $($widened:ty),*) => {
        $(impl Scalar for $cast {
            fn to_f32(self) -> f32 {
                self as f32
            }
        })*
        $(impl Scalar for $widened {
            fn to_f32(self) -> f32 {
                self.into()
            }
        })*
    };
}

scalars!(cast: i32, i64; widened: f32, f16, bf16, E4m3, E5m2, i8, u8, i16);

impl Storage {
    const fn scalar<T: Scalar>(id: u32, name: &'static str) -> Self {
        let decode = |bytes: &[u8], values: &mut [f32]| {
            for (bytes, value) in bytes.chunks_exact(size_of::<T>()).zip(values) {
                *value = pod_read_unaligned::<T>(bytes).to_f32();
            }
        };
        Self {
            id,
            name,
            f16_scales: &[],
            values: 1,
            bytes: size_of::<T>(),
            alignment: size_of::<T>(),
            decode,
        }
    }

    const fn block<B: Block>(id: u32, name: &'static str) -> Self {
        let decode = |bytes: &[u8], values: &mut [f32]| {
            for (bytes, values) in bytes.chunks_exact(size_of::<B>()).zip(values.chunks_exact_mut(B::VALUES))
            {
                let block: B = pod_read_unaligned(bytes);
                for (index, values) in values.as_chunks_mut::<SUB_BLOCK_VALUES>().0.iter_mut().enumerate() {
                    *values = block.sub_block(index).values();
                }
            }
        };
        Self {
            id,
            name,
            f16_scales: B::F16_SCALES,
            values: B::VALUES,
            bytes: size_of::<B>(),
            alignment: align_of::<B>(),
            decode,
        }
    }
}

impl DType {
    /// The floating-point types. Arithmetic reads and writes these, and is always done in F32.
    pub const FLOATS: &[Self] = &[Self::F32, Self::F16, Self::BF16];

    /// The types of weights that are stored value by value.
    #[doc(hidden)]
    pub const FLOAT_WEIGHTS: &[Self] = &[Self::F32, Self::F16, Self::BF16, Self::F8_E4M3, Self::F8_E5M2];

    /// The eight-bit floats.
    pub const FP8: &[Self] = &[Self::F8_E4M3, Self::F8_E5M2];

    /// The name, as GGUF spells it.
    pub const fn name(self) -> &'static str {
        self.storage().name
    }

    /// The value of the C API's `gyre_type`.
    #[doc(hidden)]
    pub const fn id(self) -> u32 {
        self.storage().id
    }

    /// Where a block has its F16 fields, in bytes. Generators of random weights keep these finite.
    #[doc(hidden)]
    pub const fn f16_scales(self) -> &'static [usize] {
        self.storage().f16_scales
    }

    /// Values in one block; 1 for a scalar type.
    pub const fn block_values(self) -> usize {
        self.storage().values
    }

    /// Bytes in one block.
    pub const fn block_bytes(self) -> usize {
        self.storage().bytes
    }

    /// A block's address is a multiple of this.
    pub const fn alignment(self) -> usize {
        self.storage().alignment
    }

    /// Whether values are stored in blocks.
    pub const fn is_block(self) -> bool {
        self.block_values() > 1
    }

    /// Decodes as many whole blocks as both slices have room for. `bytes` need not be aligned.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        (self.storage().decode)(bytes, values);
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
