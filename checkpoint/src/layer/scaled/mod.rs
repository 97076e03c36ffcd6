//! Weights that are floating-point quants times scales: FP8 in all its forms, MXFP8 and NVFP4. A plain matrix of
//! floats is the case with no scales.

mod decode;

use super::*;

/// The names of a weight's scales: ComfyUI's, its earlier one, and DeepSeek's, which multiplies like the others.
pub const WEIGHT_SCALES: [&str; 3] = ["weight_scale", EARLIER_SCALE, BLOCK_SCALE];
pub const EARLIER_SCALE: &str = "scale_weight";
const BLOCK_SCALE: &str = "weight_scale_inv";
/// NVFP4's scale of the whole weight.
const OUTER_SCALE: &str = "weight_scale_2";
/// A factor for each input, which AWQ smoothing has taken out of the weight's columns.
const SMOOTHING: &str = "pre_quant_scale";

/// The inputs that share a scale in MXFP8 and in NVFP4.
const MXFP8_GROUP: usize = 32;
const NVFP4_GROUP: usize = 16;
/// The rows and columns of a tile of cuBLAS's layout, in which ComfyUI stores the scales of both.
const SWIZZLE: [usize; 2] = [128, 4];

/// A descriptor's name for floating-point quants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// With the type that bytes stand for. A weight's own type wins, as ComfyUI calls all earlier files E4M3.
    Fp8(Dtype),
    Mxfp8,
    Nvfp4,
}

impl Format {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "float8_e4m3fn"
            | "float8_e4m3fn_rowwise"
            | "float8_e4m3fn_blockwise"
            | "float8_e4m3fn_block3d" => Some(Self::Fp8(Dtype::F8_E4M3)),
            "float8_e5m2" => Some(Self::Fp8(Dtype::F8_E5M2)),
            "mxfp8" => Some(Self::Mxfp8),
            "nvfp4" => Some(Self::Nvfp4),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub struct Scaled<'a> {
    pub weight: &'a Tensor,
    /// Of the weight that it stands for. It has at least one value.
    pub shape: Vec<usize>,
    /// The type of the quants. F4 is two in a byte, the even column high.
    pub quants: Dtype,
    /// Every one multiplies the quants.
    pub factors: Vec<Scales<'a>>,
}

/// One value for each block of a matrix.
#[derive(Debug)]
pub struct Scales<'a> {
    pub values: Floats<'a>,
    /// Rows and columns of the weight that share a value. The last blocks may be cut short.
    block: [usize; 2],
    is_swizzled: bool,
}

impl<'a> Scaled<'a> {
    pub fn plain(weight: &'a Tensor) -> Self {
        Self { weight, shape: weight.shape.clone(), quants: weight.dtype, factors: Vec::new() }
    }

    /// Its rows, over all outer axes, and its columns.
    pub fn matrix(&self) -> [usize; 2] {
        let columns = self.shape.last().copied().unwrap_or(1);
        [self.shape.iter().product::<usize>() / columns, columns]
    }

    /// The type that it takes where it stays in floating point. BF16 has five more bits than FP8, and its range.
    pub fn plain_type(&self) -> Dtype {
        if matches!(self.quants, Dtype::F32 | Dtype::F16) { Dtype::F32 } else { Dtype::BF16 }
    }

    /// The block that each of `scales` covers, going by their shape and a descriptor's `stated` size.
    fn block(&self, scales: &Tensor, stated: Option<usize>) -> Option<[usize; 2]> {
        let [rows, columns] = self.matrix();
        let is_cut_short = scales.name.ends_with(BLOCK_SCALE);
        match (&self.shape[..], &scales.shape[..]) {
            _ if scales.count() == 1 => Some([rows, columns]),
            ([outputs, ..], [count, ..]) if count == outputs && scales.count() == *count => {
                Some([rows / outputs, columns])
            }
            ([_, _], &[down, across] | &[down, across, 1] | &[down, 1, across, 1]) => Some([
                block_side(rows, down, stated, is_cut_short)?,
                block_side(columns, across, stated, is_cut_short)?,
            ]),
            _ => None,
        }
    }
}

/// The length of each of `parts` blocks along an axis of `size`, unless that is in doubt. Some writers cut the axis
/// evenly; others use a power of two, and the last block `is_cut_short`.
fn block_side(size: usize, parts: usize, stated: Option<usize>, is_cut_short: bool) -> Option<usize> {
    let fits = |side: &usize| size.div_ceil(*side) == parts;
    let least = size.div_ceil(parts.max(1));
    let even = Some(least).filter(|_| size.is_multiple_of(parts));
    let power = least.checked_next_power_of_two().filter(fits);
    match (even, power) {
        _ if parts == 1 || parts == size => even,
        _ if stated.is_some() => stated.filter(fits),
        (Some(even), Some(power)) if even != power => is_cut_short.then_some(power),
        _ => even.or(power),
    }
}

impl fmt::Display for Scaled<'_> {
    /// Such as `scaled F8_E4M3`.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.factors.first() {
            _ if self.quants == Dtype::F4 => formatter.write_str("NVFP4"),
            Some(Scales { is_swizzled: true, .. }) => formatter.write_str("MXFP8"),
            Some(_) => write!(formatter, "scaled {}", self.quants),
            None if self.weight.blocks.is_some() => formatter.write_str(&self.weight.type_name()),
            None => write!(formatter, "{}", self.quants),
        }
    }
}

impl<'a> Reader<'a> {
    pub fn scaled(&self, format: Format, descriptor: &Descriptor) -> Result<Scaled<'a>, String> {
        let mut scaled = match format {
            Format::Fp8(meant) => self.fp8(meant, descriptor)?,
            Format::Mxfp8 => {
                let quants = Scaled { quants: self.quants(Dtype::F8_E4M3)?, ..Scaled::plain(self.weight) };
                self.swizzled(quants, MXFP8_GROUP, Dtype::F8_E8M0)?
            }
            Format::Nvfp4 => self.nvfp4()?,
        };
        if let Some(smoothing) = self.optional(SMOOTHING) {
            let [rows, columns] = scaled.matrix();
            let values = Floats::of(smoothing).filter(|_| smoothing.count() == columns);
            let values =
                values.ok_or_else(|| mismatch(smoothing, format!("{columns} floating-point values")))?;
            scaled.factors.push(Scales { values, block: [rows, 1], is_swizzled: false });
        }
        Ok(scaled)
    }

    fn quants(&self, meant: Dtype) -> Result<Dtype, String> {
        let Tensor { dtype, shape, .. } = self.weight;
        let is_typed = self.weight.is_fp8() || self.weight.is_float() || *dtype == Dtype::U8;
        let quants = Floats::or_bytes(self.weight, meant).filter(|_| is_typed && self.weight.bytes() > 0);
        quants
            .map(|it| it.dtype)
            .ok_or_else(|| format!("it is {dtype} {shape:?}, and its format needs FP8 values"))
    }

    fn fp8(&self, meant: Dtype, descriptor: &Descriptor) -> Result<Scaled<'a>, String> {
        let mut scaled = Scaled { quants: self.quants(meant)?, ..Scaled::plain(self.weight) };
        // ComfyUI takes a missing scale for 1.
        let Some(scales) = WEIGHT_SCALES.iter().find_map(|part| self.optional(part)) else {
            return Ok(scaled);
        };
        // Bytes are MXFP8's exponents, whose layout only a descriptor tells.
        let values = Floats::of(scales).filter(|_| scales.dtype.bitsize() > 8);
        let (values, block) =
            values.zip(scaled.block(scales, descriptor.stated_size("group_size")?)).ok_or_else(|| {
                let blocks =
                    format!("each row or each block of {:?}, in blocks of one plain size", scaled.shape);
                mismatch(scales, format!("F32, F16 or BF16, with one value or one for {blocks}"))
            })?;
        scaled.factors.push(Scales { values, block, is_swizzled: false });
        Ok(scaled)
    }

    fn nvfp4(&self) -> Result<Scaled<'a>, String> {
        let [rows, bytes] = self.matrix(&[Dtype::U8])?;
        let quants = Scaled { shape: vec![rows, 2 * bytes], quants: Dtype::F4, ..Scaled::plain(self.weight) };
        let mut scaled = self.swizzled(quants, NVFP4_GROUP, Dtype::F8_E4M3)?;
        let outer = self.required(OUTER_SCALE)?;
        let values = Floats::of(outer).filter(|_| outer.count() == 1);
        let values = values.ok_or_else(|| mismatch(outer, "one floating-point value".into()))?;
        scaled.factors.push(Scales { values, block: scaled.matrix(), is_swizzled: false });
        Ok(scaled)
    }

    /// Adds scales of the type `meant`, one for each `group` of inputs, in whole tiles.
    fn swizzled(&self, mut scaled: Scaled<'a>, group: usize, meant: Dtype) -> Result<Scaled<'a>, String> {
        let [rows, columns] = scaled.matrix();
        // The writer pads a weight to whole groups on both axes, and does not record its true shape.
        if let Some(bias) = self.optional("bias").filter(|bias| bias.count() != rows) {
            return Err(format!("it is padded to {rows} rows, for a bias of {}", bias.count()));
        }
        let scales = self.required(WEIGHT_SCALES[0])?;
        let padded =
            [rows.next_multiple_of(SWIZZLE[0]), columns.div_ceil(group).next_multiple_of(SWIZZLE[1])];
        let fits = |it: &Floats<'_>| it.dtype == meant && scales.count() == padded[0] * padded[1];
        let values = Floats::or_bytes(scales, meant).filter(fits);
        let values = values.ok_or_else(|| mismatch(scales, format!("{meant} {padded:?}")))?;
        scaled.factors.push(Scales { values, block: [1, group], is_swizzled: true });
        Ok(scaled)
    }
}
