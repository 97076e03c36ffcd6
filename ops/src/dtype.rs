//! Element types.

use std::fmt;

use crate::blocks::{Block, BlockQ4_0, BlockQ8_0};

/// How a tensor stores its values: one by one, or in blocks that share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `F32`.
    BF16,
    /// A signed byte.
    I8,
    /// An unsigned byte.
    U8,
    /// A signed 32-bit integer.
    I32,
    /// GGUF's blocks of 32 signed bytes with one scale.
    Q8_0,
    /// GGUF's blocks of 32 nibbles with one scale.
    Q4_0,
}

struct Storage {
    name: &'static str,
    values: usize,
    bytes: usize,
    alignment: usize,
}

impl Storage {
    const fn scalar(name: &'static str, bytes: usize) -> Self {
        Self { name, values: 1, bytes, alignment: bytes }
    }

    const fn block<B: Block>(name: &'static str) -> Self {
        Self { name, values: B::VALUES, bytes: size_of::<B>(), alignment: align_of::<B>() }
    }
}

impl DType {
    /// Every type.
    pub const ALL: &[Self] =
        &[Self::F32, Self::F16, Self::BF16, Self::I8, Self::U8, Self::I32, Self::Q8_0, Self::Q4_0];

    const fn storage(self) -> Storage {
        match self {
            Self::F32 => Storage::scalar("f32", 4),
            Self::F16 => Storage::scalar("f16", 2),
            Self::BF16 => Storage::scalar("bf16", 2),
            Self::I8 => Storage::scalar("i8", 1),
            Self::U8 => Storage::scalar("u8", 1),
            Self::I32 => Storage::scalar("i32", 4),
            Self::Q8_0 => Storage::block::<BlockQ8_0>("q8_0"),
            Self::Q4_0 => Storage::block::<BlockQ4_0>("q4_0"),
        }
    }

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
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
