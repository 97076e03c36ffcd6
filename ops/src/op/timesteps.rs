//! The sinusoidal embedding of a diffusion model's timesteps.

use super::*;

/// Makes a row of each F32 timestep `t`: `cos(t f)` for each frequency `f`, then the sines, and a zero if the
/// width is odd.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Timesteps {
    /// Values in a row.
    pub width: u32,
    /// The frequencies fall geometrically from 1 toward its reciprocal.
    pub max_period: u32,
}

impl Timesteps {
    /// Each frequency over the one before it.
    #[doc(hidden)]
    pub fn ratio(self) -> f64 {
        f64::from(self.max_period).powf(-1.0 / f64::from(self.width / 2))
    }

    /// Value `column` of the row for `time`.
    #[doc(hidden)]
    pub fn value(self, time: f32, column: usize) -> f32 {
        let half = self.width as usize / 2;
        if column >= 2 * half {
            return 0.0;
        }
        let angle = f64::from(time) * self.ratio().powf((column % half) as f64);
        (if column < half { angle.cos() } else { angle.sin() }) as f32
    }
}

// | `timesteps` | times | **`width`**, **`max_period`** |
pub(super) const CONSTRUCTORS: &[Constructor] = &[("timesteps", |p| {
    Ok(Op::Timesteps(Timesteps { width: p.required("width")?, max_period: p.required("max_period")? }))
})];

impl Definition for Timesteps {
    fn properties(&self) -> Properties {
        Properties::new("timesteps").tolerance(FEW_ROUNDINGS)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [times] = exactly(inputs)?;
        Refusal::check_parameter(self.max_period > 0, "the longest period", "positive", 0)?;
        let rule = times.operand("the timesteps").typed(&[DType::F32])?.contiguous()?;
        rule.shaped([times.width(), 1, 1, 1])?;
        TensorDesc::contiguous(DType::F32, &[self.width as usize, times.width()])
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        Reference::rows(output, Reference::MEMORY_BOUND, move |row| {
            (0..output.width()).map(|column| self.value(inputs[0].at(row), column)).collect()
        })
    }
}
