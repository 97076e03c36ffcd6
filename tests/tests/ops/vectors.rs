//! Results of the ConvRot fork's own CPU code, which every device must match bit for bit.

use std::sync::Arc;

use gyre::{DType, Device, Graph, Group, Op, Program, Signature, TensorDesc, convrot};
use gyre_ops::reference;
use safetensors::SafeTensors;

use crate::subjects::Subject;

const FILE: &[u8] = include_bytes!("../../data/convrot-vectors.safetensors");

struct Vector {
    name: String,
    group: Option<Group>,
    /// Weights, activations, weight scales and perhaps a bias.
    inputs: Vec<(TensorDesc, &'static [u8])>,
    packed: Option<&'static [u8]>,
    y: &'static [u8],
}

fn vectors() -> Vec<Vector> {
    let file = SafeTensors::deserialize(FILE).unwrap();
    let vector = |name: &str| {
        let tensor = |part: &str| file.tensor(&format!("{name}.{part}")).ok();
        let input = |(part, dtype)| {
            let shape: Vec<usize> = tensor(part)?.shape().iter().rev().copied().collect();
            Some((TensorDesc::contiguous(dtype, &shape).unwrap(), tensor(part)?.data()))
        };
        let parts =
            [("weight", DType::I8), ("x", DType::F32), ("weight_scale", DType::F32), ("bias", DType::F32)];
        let size: u32 = bytemuck::pod_read_unaligned(tensor("group").unwrap().data());
        Vector {
            name: name.into(),
            group: (size != 0).then(|| Group::new(size as usize).unwrap()),
            inputs: parts.into_iter().filter_map(input).collect(),
            packed: tensor("packed").map(|packed| packed.data()),
            y: tensor("y").unwrap().data(),
        }
    };
    let all: Vec<Vector> =
        file.names().iter().filter_map(|name| name.strip_suffix(".group")).map(vector).collect();
    assert_eq!(all.len(), 8);
    all
}

/// Runs each vector from F32 and through the packed form, as it is and with its rows repeated, which takes it
/// from the GEMV kernels to the GEMM kernels.
pub fn check(subject: &Subject) {
    for vector in vectors() {
        for repeats in [1, 7] {
            check_one(
                &subject.device,
                &vector,
                repeats,
                &format!("{} x{repeats} on {}", vector.name, subject.name),
            );
        }
    }
}

fn check_one(device: &Arc<dyn Device>, vector: &Vector, repeats: usize, what: &str) {
    let mut data: Vec<(TensorDesc, Vec<u8>)> =
        vector.inputs.iter().map(|&(desc, bytes)| (desc, bytes.to_vec())).collect();
    let [k, rows, ..] = data[1].0.shape();
    data[1] = (TensorDesc::contiguous(DType::F32, &[k, rows, repeats]).unwrap(), data[1].1.repeat(repeats));

    let mut graph = Graph::new();
    let inputs: Vec<_> = data.iter().map(|&(desc, _)| graph.input(desc)).collect();
    let op = Op::MatMulInt8 { group: vector.group };
    let mut results = vec![graph.apply(op, &inputs).unwrap()];
    let packed = vector.group.map(|group| graph.apply(Op::QuantizeConvRot { group }, &inputs[1..2]).unwrap());
    if let Some(packed) = packed {
        results.push(graph.apply(op, &[&[inputs[0], packed], &inputs[2..]].concat()).unwrap());
    }
    results.iter().chain(&packed).for_each(|&value| graph.mark_output(value).unwrap());

    let mut program = Program::compile(&graph, std::slice::from_ref(device)).unwrap();
    inputs.iter().zip(&data).for_each(|(&input, (_, bytes))| program.write(input, bytes).unwrap());
    program.run().unwrap();
    for result in results {
        assert!(program.read::<u8>(result).unwrap() == vector.y.repeat(repeats), "the result of {what}");
    }
    if let (Some(packed), Some(expected), 1) = (packed, vector.packed, repeats) {
        let written = convrot::Packed { depth: k, rows }.scales_offset() + 4 * rows;
        assert!(
            program.read::<u8>(packed).unwrap()[..written] == expected[..written],
            "the packed form of {what}"
        );
    }
}

#[test]
fn the_reference_matches_the_fork() {
    let run = |op: Op, inputs: &[(TensorDesc, &[u8])]| {
        let (descs, data): (Vec<_>, Vec<_>) = inputs.iter().copied().unzip();
        let output = op.output(&descs, None).unwrap();
        let mut bytes = vec![0; output.span()];
        reference::run(&Signature::new(op, descs, output).unwrap(), &data, &mut bytes);
        bytes
    };
    for Vector { name, group, inputs, packed, y } in vectors() {
        assert!(run(Op::MatMulInt8 { group }, &inputs) == y, "the result of {name}");
        if let Some(packed) = packed {
            assert!(
                run(Op::QuantizeConvRot { group: group.unwrap() }, &inputs[1..2]) == packed,
                "the packed form of {name}"
            );
        }
    }
}
