//! Depthwise convolution and pooling. A thread makes a row of the result, with one pass over it for each tap.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_graph::Error;
use gyre_ops::convolution::{Patches, coordinates};
use gyre_ops::{Pooling, Refusal, Signature, Space, TensorDesc, Window};

use crate::formats::convert::decode_row;
use crate::ops::kernel::{Call, Kernel, memory_cost};
use crate::simd::{math, vectorized};

/// A pooling window this wide is reduced in vectors of its own.
const WIDE: usize = 32;

/// A window over F32 images.
struct Rows {
    patches: Patches,
    /// In values.
    strides: [usize; 5],
}

/// The places in a row where one horizontal tap is over the input, and the index in a line of its first value there.
type Pass = (Range<usize>, usize);

impl Rows {
    fn new(window: Window, images: &TensorDesc) -> Result<Self, Refusal> {
        let patches = Patches::new(window, Space::Plane, images)?;
        Ok(Self { patches, strides: patches.strides.map(|stride| stride / size_of::<f32>()) })
    }

    fn cost(&self, signature: &Signature) -> usize {
        memory_cost(signature.output().values()).saturating_mul(self.patches.taps().div_ceil(4))
    }

    /// The channel of a row of a planar result, and the input's rows under it, each with its vertical tap.
    #[inline(always)]
    fn under<'a>(
        &'a self,
        x: &'a [f32],
        row: usize,
    ) -> (usize, impl Iterator<Item = (usize, &'a [f32])> + Clone) {
        let Self { patches, strides } = self;
        let [y, channel, image] = coordinates(row, [patches.places[1], patches.channels, patches.images]);
        let plane = &x[channel * strides[3] + image * strides[4]..];
        let line = move |tap| Some((tap, &plane[patches.coordinate(1, y, tap)? * strides[1]..]));
        (channel, (0..patches.window.size[1] as usize).filter_map(line))
    }

    /// The input's columns under an undilated window at `place`.
    #[inline(always)]
    fn columns(&self, place: usize) -> Range<usize> {
        let Patches { window, input, .. } = &self.patches;
        let edge = |tap: u32| {
            (place * window.stride[0] as usize + tap as usize).saturating_sub(window.padding[0] as usize)
        };
        edge(0).min(input[0])..edge(window.size[0]).min(input[0])
    }

    fn passes(&self) -> Vec<Pass> {
        let pass = |tap| {
            let places = self.patches.places_inside(0, tap);
            let first = self.patches.coordinate(0, places.start, tap).unwrap_or(0);
            (places, first * self.strides[0])
        };
        (0..self.patches.window.size[0] as usize).map(pass).collect()
    }

    /// Updates each of `results` with the value of `line` under one tap, unless that is padding.
    #[inline(always)]
    fn pass(
        &self,
        results: &mut [f32],
        line: &[f32],
        (places, first): &Pass,
        update: impl Fn(f32, f32) -> f32,
    ) {
        let (results, line) = (&mut results[places.clone()], &line[*first..]);
        // Only a constant step vectorizes.
        match self.patches.window.stride[0] as usize * self.strides[0] {
            1 => update_every::<1>(results, line, update),
            2 => update_every::<2>(results, line, update),
            step => results
                .iter_mut()
                .enumerate()
                .for_each(|(at, result)| *result = update(*result, line[at * step])),
        }
    }
}

#[inline(always)]
fn update_every<const STEP: usize>(results: &mut [f32], line: &[f32], update: impl Fn(f32, f32) -> f32) {
    let (steps, rest) = line.as_chunks::<STEP>();
    for (result, step) in results.iter_mut().zip(steps) {
        *result = update(*result, step[0]);
    }
    if let Some(last) = results.get_mut(steps.len()) {
        *last = update(*last, rest[0]);
    }
}

/// Whether the order in memory is channels, width, height and images, without gaps.
fn is_channels_last(desc: &TensorDesc) -> bool {
    let [shape, strides] = [desc.shape(), desc.strides()].map(|all| [2, 0, 1, 3].map(|axis| all[axis]));
    TensorDesc::strided(desc.dtype(), shape, strides, 0).is_ok_and(|permuted| permuted.is_contiguous())
}

pub(in crate::ops) fn plan_convolution(window: Window, signature: &Signature) -> Result<Kernel, Refusal> {
    let (images, output) = (&signature.inputs()[1], signature.output());
    let rows = Rows::new(window, images)?;
    let cost = rows.cost(signature);
    if rows.patches.channels > 1 && rows.strides[3] == 1 && is_channels_last(output) {
        return Ok(Kernel::new(cost, move |call| convolve_channels_last(&rows, call)));
    }
    Refusal::check_layout(
        output.is_contiguous(),
        "the result",
        "contiguous, or channels-last as the images are",
    )?;
    Ok(Kernel::new(cost, move |call| convolve_planes(&rows, call)))
}

/// Decodes the weights into the workspace, as `[channels, taps]`.
fn weights<'a>(patches: &Patches, desc: &TensorDesc, data: &[u8], buffer: &'a mut [u8]) -> &'a [f32] {
    let (values, [across, down, _, stride]) =
        (&mut cast_slice_mut::<_, f32>(buffer)[..patches.k()], desc.strides());
    for (tap, values) in values.chunks_exact_mut(patches.channels).enumerate() {
        let data = &data[tap % desc.width() * across + tap / desc.width() * down..];
        for (channel, value) in values.chunks_exact_mut(1).enumerate() {
            decode_row(desc.dtype(), &data[channel * stride..][..desc.dtype().block_bytes()], value);
        }
    }
    values
}

fn convolve_planes(
    rows: &Rows,
    Call { level, signature, cost, operands, threads, workspace }: Call,
) -> Result<(), Error> {
    let (patches, x, passes) = (&rows.patches, cast_slice(operands.inputs[1]), rows.passes());
    workspace.buffer.reserve(patches.k() * size_of::<f32>())?;
    let weights = weights(patches, &signature.inputs()[0], operands.inputs[0], workspace.buffer.bytes());
    threads.for_each_row(cost, 0, (cast_slice_mut(operands.output), patches.places[0]), |row, results, _| {
        vectorized!(level, {
            results.fill(0.0);
            let (channel, lines) = rows.under(x, row);
            for (down, line) in lines {
                for (across, pass) in passes.iter().enumerate() {
                    let weight = weights[(down * passes.len() + across) * patches.channels + channel];
                    rows.pass(results, line, pass, |sum, value| sum + weight * value);
                }
            }
        });
    })
}

/// Here a row is one pixel's channels.
fn convolve_channels_last(
    Rows { patches, strides }: &Rows,
    Call { level, signature, cost, operands, threads, workspace }: Call,
) -> Result<(), Error> {
    let (x, [width, height, _]) =
        (cast_slice::<_, f32>(operands.inputs[1]), patches.window.size.map(|size| size as usize));
    workspace.buffer.reserve(patches.k() * size_of::<f32>())?;
    let weights = weights(patches, &signature.inputs()[0], operands.inputs[0], workspace.buffer.bytes());
    threads.for_each_row(
        cost,
        0,
        (cast_slice_mut::<_, f32>(operands.output), patches.channels),
        |pixel, results, _| {
            let [column, row, image] =
                coordinates(pixel, [patches.places[0], patches.places[1], patches.images]);
            vectorized!(level, {
                results.fill(0.0);
                for down in 0..height {
                    let Some(y) = patches.coordinate(1, row, down) else { continue };
                    for across in 0..width {
                        let Some(at) = patches.coordinate(0, column, across) else { continue };
                        let values = &x[image * strides[4] + y * strides[1] + at * strides[0]..];
                        let weights = &weights[(down * width + across) * patches.channels..];
                        for ((sum, value), weight) in results.iter_mut().zip(values).zip(weights) {
                            *sum += weight * value;
                        }
                    }
                }
            });
        },
    )
}

pub(in crate::ops) fn plan_pool(
    window: Window,
    pooling: Pooling,
    signature: &Signature,
) -> Result<Kernel, Refusal> {
    let rows = Rows::new(window, &signature.inputs()[0])?;
    Ok(Kernel::new(rows.cost(signature), move |Call { level, cost, operands, threads, .. }: Call| {
        let (x, output) = (cast_slice(operands.inputs[0]), cast_slice_mut(operands.output));
        let is_wide = window.size[0] as usize >= WIDE.min(2 * rows.patches.places[0]);
        let passes = (!is_wide).then(|| rows.passes());
        let passes = passes.as_deref();
        threads.for_each_row(cost, 0, (output, rows.patches.places[0]), |row, results, _| {
            vectorized!(level, {
                let lines = rows.under(x, row).1.map(|(_, line)| line);
                if pooling == Pooling::Max {
                    return pool(&rows, passes, results, lines, f32::MIN, |most, value| {
                        if value > most { value } else { most }
                    });
                }
                pool(&rows, passes, results, lines.clone(), 0.0, |sum, value| sum + value);
                let (height, taps) = (lines.count(), rows.patches.taps());
                for (place, result) in results.iter_mut().enumerate() {
                    let count =
                        if pooling == Pooling::Mean { taps } else { height * rows.columns(place).len() };
                    *result /= count.max(1) as f32;
                }
            });
        })
    }))
}

/// Without `passes`, it reduces one window after another.
#[inline(always)]
fn pool<'a>(
    rows: &Rows,
    passes: Option<&[Pass]>,
    results: &mut [f32],
    lines: impl Iterator<Item = &'a [f32]>,
    start: f32,
    combine: impl Fn(f32, f32) -> f32 + Copy,
) {
    results.fill(start);
    for line in lines {
        if let Some(passes) = passes {
            for pass in passes {
                rows.pass(results, line, pass, combine);
            }
            continue;
        }
        for (place, result) in results.iter_mut().enumerate() {
            let values = &line[rows.columns(place)];
            let part = match values.len() {
                ..WIDE => values.iter().copied().fold(start, combine),
                _ => math::fold(values, start, |value| value, combine),
            };
            *result = combine(*result, part);
        }
    }
}
