//! Element types.

use std::fmt;

use bytemuck::{Pod, pod_read_unaligned};
use half::{bf16, f16};

use crate::blocks::{self, Block, PART_VALUES};
use crate::fp8::{E4m3, E5m2};

/// Declares [`DType`] and its lists from one table. A row is the variant, GGUF's name and what is stored.
macro_rules! types {
    (
        scalars { $(#[$scalar_doc:meta] $scalar:ident($scalar_name:literal, $value:ty),)* }
        blocks { $(#[$block_doc:meta] $block:ident($block_name:literal, $layout:ident),)* }
    ) => {
        /// How a tensor stores its values: one by one, or in blocks that share a scale.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        #[allow(non_camel_case_types, reason = "the names are ggml's")]
        pub enum DType {
            $(#[$scalar_doc] $scalar,)*
            $(#[$block_doc] $block,)*
        }

        impl DType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$scalar,)* $(Self::$block,)*];

            /// The block types.
            pub const BLOCKS: &[Self] = &[$(Self::$block,)*];

            const fn storage(self) -> Storage {
                match self {
                    $(Self::$scalar => Storage::scalar::<$value>($scalar_name),)*
                    $(Self::$block => Storage::block::<blocks::$layout>($block_name),)*
                }
            }
        }
    };
}

types! {
    scalars {
        /// IEEE single precision.
        F32("f32", f32),
        /// IEEE half precision.
        F16("f16", f16),
        /// The upper half of an `F32`.
        BF16("bf16", bf16),
        /// A signed byte.
        I8("i8", i8),
        /// An unsigned byte.
        U8("u8", u8),
        /// A signed 32-bit integer.
        I32("i32", i32),
        /// A signed 64-bit integer.
        I64("i64", i64),
        /// A float of a byte, with four bits of exponent. It can be copied, and cast to wider types.
        F8_E4M3("f8_e4m3", E4m3),
        /// The same with five bits of exponent.
        F8_E5M2("f8_e5m2", E5m2),
    }
    blocks {
        /// GGUF's blocks of 32 signed bytes with one scale.
        Q8_0("q8_0", BlockQ8_0),
        /// GGUF's blocks of 32 nibbles with one scale.
        Q4_0("q4_0", BlockQ4_0),
        /// GGUF's blocks of 32 nibbles with a scale and an offset.
        Q4_1("q4_1", BlockQ4_1),
        /// GGUF's blocks of 32 five-bit codes with one scale.
        Q5_0("q5_0", BlockQ5_0),
        /// GGUF's blocks of 32 five-bit codes with a scale and an offset.
        Q5_1("q5_1", BlockQ5_1),
        /// GGUF's blocks of 256 two-bit codes, with a scale and an offset for each 16.
        Q2_K("q2_K", BlockQ2K),
        /// GGUF's blocks of 256 three-bit codes, with a scale for each 16.
        Q3_K("q3_K", BlockQ3K),
        /// GGUF's blocks of 256 nibbles, with a scale and an offset for each 32.
        Q4_K("q4_K", BlockQ4K),
        /// GGUF's blocks of 256 five-bit codes, with a scale and an offset for each 32.
        Q5_K("q5_K", BlockQ5K),
        /// GGUF's blocks of 256 six-bit codes, with a scale for each 16.
        Q6_K("q6_K", BlockQ6K),
        /// GGUF's blocks of 32 nibbles that index a table, with one scale.
        IQ4_NL("iq4_nl", BlockIq4Nl),
        /// GGUF's blocks of 256 nibbles that index a table, with a scale for each 32.
        IQ4_XS("iq4_xs", BlockIq4Xs),
        /// GGUF's blocks of 32 four-bit floats with a power of two as their scale.
        MXFP4("mxfp4", BlockMxfp4),
    }
}

struct Storage {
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

scalars!(cast: i32, i64; widened: f32, f16, bf16, E4m3, E5m2, i8, u8);

impl Storage {
    const fn scalar<T: Scalar>(name: &'static str) -> Self {
        let decode = |bytes: &[u8], values: &mut [f32]| {
            for (bytes, value) in bytes.chunks_exact(size_of::<T>()).zip(values) {
                *value = pod_read_unaligned::<T>(bytes).to_f32();
            }
        };
        Self { name, values: 1, bytes: size_of::<T>(), alignment: size_of::<T>(), decode }
    }

    const fn block<B: Block>(name: &'static str) -> Self {
        let decode = |bytes: &[u8], values: &mut [f32]| {
            for (bytes, values) in bytes.chunks_exact(size_of::<B>()).zip(values.chunks_exact_mut(B::VALUES))
            {
                let block: B = pod_read_unaligned(bytes);
                for (part, values) in values.as_chunks_mut::<PART_VALUES>().0.iter_mut().enumerate() {
                    *values = block.part(part).values();
                }
            }
        };
        Self { name, values: B::VALUES, bytes: size_of::<B>(), alignment: align_of::<B>(), decode }
    }
}

impl DType {
    /// The floating-point types. Arithmetic reads and writes these, and is always done in F32.
    pub const FLOATS: &[Self] = &[Self::F32, Self::F16, Self::BF16];

    /// The eight-bit floats, which only a copy reads.
    pub const FP8: &[Self] = &[Self::F8_E4M3, Self::F8_E5M2];

    /// The name, as GGUF spells it.
    pub const fn name(self) -> &'static str {
        self.storage().name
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
