//! The fields of a GGUF header, in the order in which they are stored.

use std::fs::File;
use std::io::{self, BufReader, Read, Take};

use gyre_ops::DType;

use super::{MOST_ENTRIES, Metadata, Tensor, ensure};

/// GGUF's limit for a key. A longer value, such as a chat template, is of no use here.
const LONGEST_STRING: u64 = 65_535;
/// One more than ggml has: ComfyUI-GGUF stores the kernels of 3-D convolutions as they are.
const MOST_AXES: u64 = 5;
/// How the keys start under which ComfyUI-GGUF keeps the shapes of tensors that it has cut into rows of whole blocks.
const ORIGINAL_SHAPE: &str = "comfy.gguf.orig_shape.";

const STRING: u64 = 8;
const ARRAY: u64 = 9;
/// The unsigned types of value.
const COUNTS: [u64; 4] = [0, 2, 4, 10];
/// The integer types of 32 and 64 bits.
const EXTENTS: [u64; 4] = [4, 5, 10, 11];
/// The size of each type of value, where it is fixed.
const SIZES: [u64; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8];
/// The types of tensor, in the order of their numbers in a file. A dash is one that was withdrawn.
const TENSOR_TYPES: &str = "f32 f16 q4_0 q4_1 - - q5_0 q5_1 q8_0 q8_1 q2_K q3_K q4_K q5_K q6_K q8_K iq2_xxs iq2_xs \
    iq3_xxs iq1_s iq4_nl iq3_s iq2_s iq4_xs i8 i16 i32 i64 f64 iq1_m bf16 - - - tq1_0 tq2_0 - - - mxfp4 nvfp4 q1_0 \
    q2_0 f8_e4m3";

pub struct Reader(pub Take<BufReader<File>>);

impl Reader {
    /// All that follows the magic.
    pub fn header(&mut self) -> Result<(Metadata, Vec<Tensor>), String> {
        let version = self.number(4)?;
        ensure!(matches!(version, 2 | 3), "its version is {version}, and gyre knows 2 and 3");
        let (tensors, keys) = (self.number(8)?, self.number(8)?);
        ensure!(tensors.max(keys) <= MOST_ENTRIES, "it claims {tensors} tensors and {keys} keys");
        let mut metadata = Metadata::default();
        (0..keys).try_for_each(|_| self.entry(&mut metadata))?;
        let text = |key: &str| metadata.texts.get(key).cloned().unwrap_or_default();
        (metadata.name, metadata.architecture) = (text("general.name"), text("general.architecture"));
        let tokenizer = metadata.texts.get("tokenizer.ggml.model");
        metadata.has_tokenizer = tokenizer.is_some_and(|it| !matches!(&**it, "none" | "no_vocab"));
        Ok((metadata, (0..tensors).map(|_| self.tensor()).collect::<Result<_, _>>()?))
    }

    fn entry(&mut self, metadata: &mut Metadata) -> Result<(), String> {
        let (key, kind) = (self.string()?, self.number(4)?);
        match (key.strip_prefix(ORIGINAL_SHAPE), kind) {
            (Some(tensor), ARRAY) => {
                let (kind, axes) = (self.number(4)?, self.number(8)?);
                ensure!(EXTENTS.contains(&kind), "{key} is not an array of integers");
                metadata.original_shapes.insert(tensor.into(), self.shape(&key, axes, SIZES[kind as usize])?);
            }
            (Some(_), _) => return Err(format!("{key} is not an array of integers")),
            (None, STRING) => match self.number(8)? {
                length @ ..=LONGEST_STRING => _ = metadata.texts.insert(key, self.text(length)?),
                length => self.skip(length)?,
            },
            (None, ARRAY) => {
                let (kind, count) = (self.number(4)?, self.number(8)?);
                self.skip_values(kind, count)?;
            }
            _ if COUNTS.contains(&kind) => {
                _ = metadata.counts.insert(key, self.number(SIZES[kind as usize])?)
            }
            _ => self.skip_values(kind, 1)?,
        }
        Ok(())
    }

    fn tensor(&mut self) -> Result<Tensor, String> {
        let (name, axes) = (self.string()?, self.number(4)?);
        let shape = self.shape(&name, axes, 8)?;
        let (number, offset) = (self.number(4)?, self.number(8)?);
        let type_name = TENSOR_TYPES.split(' ').nth(number as usize).filter(|&name| name != "-");
        let dtype = DType::ALL.iter().copied().find(|dtype| Some(dtype.name()) == type_name);
        let (values, bytes) = dtype.map_or((1, 0), |dtype| (dtype.block_values(), dtype.block_bytes()));
        ensure!(
            shape.first().unwrap_or(&1).is_multiple_of(values),
            "the rows of {name} are not whole blocks"
        );
        let bytes = (shape.iter().product::<usize>() / values * bytes) as u64;
        let type_name = type_name.map_or_else(|| format!("type {number}"), String::from);
        Ok(Tensor { name, shape, type_name, dtype, bytes, file: 0, offset })
    }

    /// Extents of `size` bytes each. The values that they span can be counted in bytes of any type, in any order.
    fn shape(&mut self, name: &str, axes: u64, size: u64) -> Result<Vec<usize>, String> {
        ensure!(axes <= MOST_AXES, "{name} has {axes} axes");
        let extent = |_| usize::try_from(self.number(size)?).map_err(|error| error.to_string());
        let shape = (0..axes).map(extent).collect::<Result<Vec<_>, _>>()?;
        let bytes =
            shape.iter().try_fold(size_of::<f64>(), |bytes, &extent| bytes.checked_mul(extent.max(1)));
        ensure!(bytes.is_some(), "{name} has the impossible shape {shape:?}");
        Ok(shape)
    }

    pub fn number(&mut self, size: u64) -> Result<u64, String> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes[..size as usize]).map_err(|error| error.to_string())?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn string(&mut self) -> Result<String, String> {
        let length = self.number(8)?;
        ensure!(length <= LONGEST_STRING, "a name is {length} bytes long");
        self.text(length)
    }

    fn text(&mut self, length: u64) -> Result<String, String> {
        let mut bytes = vec![0; length as usize];
        self.0.read_exact(&mut bytes).map_err(|error| error.to_string())?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn skip_values(&mut self, kind: u64, count: u64) -> Result<(), String> {
        match SIZES.get(kind as usize) {
            Some(&size) if size > 0 => self.skip(count.saturating_mul(size)),
            _ if kind == STRING => {
                ensure!(count <= self.0.limit() / 8, "an array claims {count} strings");
                (0..count).try_for_each(|_| {
                    let length = self.number(8)?;
                    self.skip(length)
                })
            }
            _ => Err(format!("a value has the type {kind}")),
        }
    }

    fn skip(&mut self, bytes: u64) -> Result<(), String> {
        ensure!(bytes <= self.0.limit(), "a value claims {bytes} bytes");
        io::copy(&mut self.0.by_ref().take(bytes), &mut io::sink())
            .map(drop)
            .map_err(|error| error.to_string())
    }
}
