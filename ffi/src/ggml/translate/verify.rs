//! Verifies each variant of an extension op, once, against the host's own CPU kernel for it.
//!
//! The host has changed its ops without renaming them, and a new order of sources or another packing shows in no
//! shape. The probe's inputs are small integers and powers of two, so the order of the arithmetic changes no bit.
//! Any other difference counts, even in how a scale is rounded, since gyre promises bit-exact agreement with the host.
//!
//! Only a codebook's levels are left out of that. The format rounds them to INT8, which some of the host's CPU kernels
//! skip, so the probe's are whole numbers.

use std::collections::HashMap;
use std::sync::LazyLock;

use gyre_ops::reference;

use super::*;
use crate::ggml::host::cpu_backend::{self, CpuBackend, ShadowTensor};
use crate::sync::Mutex;

/// The probe's activations. Every group divides their width, and their rows need padding.
const ACTIVATIONS: [usize; 4] = [256, 2, 3, 1];
const ROWS: usize = ACTIVATIONS[1] * ACTIVATIONS[2];
const OUTPUTS: usize = 5;
const CODEBOOK: [usize; 4] = [16, 1, 1, 1];

/// An op with its attributes, excluding the shape.
type Variant = (ExtensionOp, [i32; 2]);

static VERIFIED: LazyLock<Mutex<HashMap<Variant, bool>>> = LazyLock::new(Mutex::default);

/// Refuses `operation` if the host computes its `variant` differently. Without a kernel of the host's, nothing can be compared.
/// `sources` says which of the node's sources each input is.
pub fn check(operation: &Operation, sources: &[usize], variant: Variant) -> Result<(), Refusal> {
    let known = VERIFIED.lock().get(&variant).copied();
    let agrees = match known {
        Some(agrees) => agrees,
        None if !cpu_backend::supports(operation.output) => true,
        None => {
            let agrees = agrees(operation, sources, &probe_for(&operation.signature()?)?);
            *VERIFIED.lock().entry(variant).or_insert(agrees)
        }
    };
    Refusal::check_layout(agrees, "the op", "one that the host's own kernel computes as gyre does")
}

/// A signature with the bytes of its inputs, in words so that they are aligned.
struct Probe {
    signature: Signature,
    inputs: Vec<Vec<u64>>,
}

fn words(bytes: &[u8]) -> Vec<u64> {
    bytemuck::pod_collect_to_vec(bytes)
}

/// Data that tells input `index` from the others.
fn fill(index: usize, desc: &TensorDesc) -> Vec<u64> {
    let integers = (0..desc.values()).map(|at| ((at + 1) * (at + index + 3) % 251) as i32 - 125);
    match desc.dtype() {
        DType::I8 => words(&integers.map(|integer| integer as u8).collect::<Vec<_>>()),
        // From 1 to 3, in halves.
        DType::F8_E4M3 => words(
            &integers
                .map(|it| [0x38, 0x3c, 0x40, 0x42, 0x44][it.rem_euclid(5) as usize])
                .collect::<Vec<u8>>(),
        ),
        // Even numbers, whose products with those stay within INT8.
        _ if desc.shape() == CODEBOOK => {
            words(bytemuck::cast_slice(&integers.map(|it| (it / 6 * 2) as f32).collect::<Vec<_>>()))
        }
        _ if desc.shape() == ACTIVATIONS => {
            words(bytemuck::cast_slice(&integers.map(|it| it as f32).collect::<Vec<_>>()))
        }
        _ => {
            let powers: Vec<f32> = (0..desc.values()).map(|at| 0.5_f32.powi((at + index) as i32)).collect();
            words(bytemuck::cast_slice(&powers))
        }
    }
}

impl Probe {
    fn new(op: Op, descs: Vec<TensorDesc>) -> Result<Self, Refusal> {
        let inputs = descs.iter().enumerate().map(|(index, desc)| fill(index, desc)).collect();
        let output = op.output(&descs, Some(ACTIVATIONS))?;
        Ok(Self { signature: Signature::new(op, descs, output)?, inputs })
    }

    fn empty_result(&self) -> Vec<u64> {
        words(&vec![0; self.signature.output().span()])
    }

    fn expected(&self) -> Vec<u64> {
        let inputs: Vec<&[u8]> = self.inputs.iter().map(|input| bytemuck::cast_slice(input)).collect();
        let mut result = self.empty_result();
        reference::run(&self.signature, &inputs, bytemuck::cast_slice_mut(&mut result));
        result
    }
}

/// The same op on the probe's sizes.
fn probe_for(signature: &Signature) -> Result<Probe, Refusal> {
    let (op, rows) = (signature.op(), |dtype| TensorDesc::contiguous(dtype, &ACTIVATIONS));
    if let Op::QuantizeConvRot { .. } = op {
        return Probe::new(op, vec![rows(DType::F32)?]);
    }
    let (scales, k) = (Scales::of(op), ACTIVATIONS[0]);
    let given = scales.inputs(signature.inputs())?;
    let is_packed = given.activations.dtype() == DType::I8 && given.row_scales.is_none();
    let packing = Probe::new(Op::QuantizeConvRot { group: Group::ONE }, vec![rows(DType::F32)?])?;
    let mut descs = vec![
        TensorDesc::contiguous(DType::I8, &[k / scales.format.per_byte(), OUTPUTS])?,
        if is_packed { *packing.signature.output() } else { rows(given.activations.dtype())? },
    ];
    for (input, shape) in [
        (given.row_scales, &[ROWS][..]),
        (given.weight_scales, &[OUTPUTS]),
        (given.codebook.map(|it| it.entries), &CODEBOOK),
        (given.codebook.map(|it| it.relative_scales), &[k / four_bit::GROUP, OUTPUTS]),
        (given.bias, &[OUTPUTS]),
    ] {
        descs.extend(input.map(|it| TensorDesc::contiguous(it.dtype(), shape)).transpose()?);
    }
    let mut probe = Probe::new(op, descs)?;
    if is_packed {
        probe.inputs[1] = packing.expected();
    }
    Ok(probe)
}

/// Whether the host gives the reference's result for a node like that of `operation`, with the operands of `probe`.
fn agrees(operation: &Operation, places: &[usize], probe: &Probe) -> bool {
    let Probe { signature, inputs } = probe;
    let (mut inputs, mut found) = (inputs.clone(), probe.empty_result());
    let operands = operation.inputs.iter().zip(signature.inputs()).zip(&mut inputs);
    let mut sources: Vec<_> = places.iter().map(|_| None).collect();
    for (((&like, desc), data), &place) in operands.zip(places) {
        sources[place] = Some(ShadowTensor::new(like, data.as_mut_ptr().cast()).leaf().resized(desc));
    }
    let mut node = ShadowTensor::new(operation.output, found.as_mut_ptr().cast()).resized(signature.output());
    let mut written = signature.output().span();
    if let Op::QuantizeConvRot { .. } = signature.op() {
        written = Packed { depth: ACTIVATIONS[0], rows: ROWS }.scales_offset() + ROWS * size_of::<f32>();
    } else {
        let shape: Vec<i64> = ACTIVATIONS[1..].iter().map(|&size| size as i64).collect();
        node.parameters()[HEADER_WORDS..][..2 * shape.len()].copy_from_slice(bytemuck::cast_slice(&shape));
    }
    // SAFETY: each shadow tensor has the type of its operand, and memory for its new shape that outlives the call.
    let outcome = CpuBackend::open().and_then(|mut cpu| unsafe { cpu.compute(node, sources, 1) });
    let written = |result: &[u64]| bytemuck::cast_slice::<_, u8>(result)[..written].to_vec();
    outcome.is_ok() && written(&found) == written(&probe.expected())
}
