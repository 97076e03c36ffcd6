//! The simulator's models of AMD's matrix instructions, against the layouts that AMD's calculator gives.

use std::fmt::Write;

use gyre_tests::sim::Simulator;
use half::{bf16, f16};

use crate::raw::{RawGpu, assert_fails};

const TABLES: &str = include_str!("../../data/amd-matrix-layouts.txt");

/// For each card, the builtins for INT8, F16 and BF16, with the type of their operands.
const BUILTINS: [(&str, [(&str, &str); 3]); 4] = [
    (
        "gfx1100",
        [
            ("wmma_i32_16x16x16_iu8_w32(true, a, true, b, sums, false)", "Vector<int, 4>"),
            ("wmma_f32_16x16x16_f16_w32(a, b, sums)", "Vector<_Float16, 16>"),
            ("wmma_f32_16x16x16_bf16_w32(a, b, sums)", "Vector<short, 16>"),
        ],
    ),
    (
        "gfx1201",
        [
            ("wmma_i32_16x16x16_iu8_w32_gfx12(true, a, true, b, sums, false)", "Vector<int, 2>"),
            ("wmma_f32_16x16x16_f16_w32_gfx12(a, b, sums)", "Vector<_Float16, 8>"),
            ("wmma_f32_16x16x16_bf16_w32_gfx12(a, b, sums)", "Vector<short, 8>"),
        ],
    ),
    ("gfx90a", [("mfma_i32_16x16x16i8(a, b, sums, 0, 0, 0)", "int"), MFMA_F16, MFMA_BF16]),
    ("gfx942", [("mfma_i32_16x16x32_i8(a, b, sums, 0, 0, 0)", "long"), MFMA_F16, MFMA_BF16]),
];
const MFMA_F16: (&str, &str) = ("mfma_f32_16x16x16f16(a, b, sums, 0, 0, 0)", "Vector<_Float16, 4>");
const MFMA_BF16: (&str, &str) = ("mfma_f32_16x16x16bf16_1k(a, b, sums, 0, 0, 0)", "Vector<short, 4>");

/// The indices of the types, and of the matrices.
const INT8: usize = 0;
const F16: usize = 1;
const A: usize = 0;
const B: usize = 1;
const D: usize = 2;

/// For each lane, the row and the column of each of its values.
type Layout = Vec<Vec<[usize; 2]>>;

/// A, B and D of the instruction that `card` has for `dtype`.
fn layouts(card: &str, dtype: usize) -> [Layout; 3] {
    let table = TABLES.split("\n\n").filter(|table| table.starts_with(card)).nth(dtype).unwrap();
    assert!(table.lines().next().unwrap().contains(["8", "f16", "bf16"][dtype]), "{table}");
    ["A", "B", "D"].map(|matrix| {
        let mut lanes = Layout::new();
        for line in table.lines().filter_map(|line| line.strip_prefix(matrix)) {
            let (first_lane, cells) = line.trim_start().split_once(' ').unwrap();
            assert_eq!(first_lane.parse(), Ok(lanes.len()));
            lanes.extend((0..16).map(|n| {
                let index = |text: &str| if text == "n" { n } else { text.parse().unwrap() };
                let place = |cell: &str| <[&str; 2]>::from(cell.split_once(',').unwrap()).map(index);
                cells.split(' ').map(place).collect()
            }));
        }
        lanes
    })
}

/// What `kernel` works on.
struct Registers {
    dtype: usize,
    /// A lane that leaves before the instruction, or -1.
    absent_lane: i32,
    /// Each lane's words of A, of B and of the sums.
    lanes: Vec<[[i32; 8]; 3]>,
}

/// Runs one of the builtins of `card` in one wavefront.
fn kernel(card: &str) -> String {
    let mut body = "using sim::Vector;
        if (lane >= warpSize || lane == data[1]) return;
        int* const mine = data + 2 + 24 * lane;"
        .to_owned();
    let (_, builtins) = BUILTINS.into_iter().find(|(name, _)| *name == card).unwrap();
    for (dtype, (call, operand)) in builtins.into_iter().enumerate() {
        let sum = if dtype == INT8 { "int" } else { "float" };
        _ = write!(
            body,
            "if (data[0] == {dtype}) {{
                {operand} a, b;
                Vector<{sum}, 256 / SIM_WAVE> sums;
                const auto load = [&](auto& to, int at) {{ __builtin_memcpy(&to, mine + at, sizeof to); }};
                load(a, 0), load(b, 8), load(sums, 16);
                sums = __builtin_amdgcn_{call};
                for (int i = 0; i < 256 / SIM_WAVE; ++i) mine[16 + i] = int(sums[i]);
            }}"
        );
    }
    body
}

/// Random A, B and C of integers, for which every type's arithmetic is exact.
struct Product {
    layouts: [Layout; 3],
    registers: Registers,
    expected: [[i32; 16]; 16],
}

impl Product {
    fn new(dtype: usize, layouts: [Layout; 3]) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let matrices @ [a, b, c] = [(); 3].map(|()| [(); 32].map(|()| [(); 32].map(|()| rng.i8(..))));
        let encode = |matrix: usize, value: i8| match (dtype, matrix) {
            (INT8, D) => i32::from(value).to_le_bytes().to_vec(),
            (_, D) => f32::from(value).to_le_bytes().to_vec(),
            (INT8, _) => value.to_le_bytes().to_vec(),
            (F16, _) => f16::from(value).to_le_bytes().to_vec(),
            _ => bf16::from(value).to_le_bytes().to_vec(),
        };
        let words = |matrix: usize, lane: usize| {
            let values = layouts[matrix][lane].iter().map(|&[row, column]| matrices[matrix][row][column]);
            let mut bytes: Vec<u8> = values.flat_map(|value| encode(matrix, value)).collect();
            bytes.resize(32, 0);
            bytemuck::pod_read_unaligned(&bytes)
        };
        let lanes = (0..layouts[D].len()).map(|lane| [A, B, D].map(|matrix| words(matrix, lane))).collect();
        let depth = layouts[A].iter().flatten().map(|[_, k]| k + 1).max().unwrap();
        let sum = |row: usize, column: usize| {
            let products = (0..depth).map(|k| i32::from(a[row][k]) * i32::from(b[k][column]));
            products.sum::<i32>() + i32::from(c[row][column])
        };
        let expected = std::array::from_fn(|row| std::array::from_fn(|column| sum(row, column)));
        Self { layouts, registers: Registers { dtype, absent_lane: -1, lanes }, expected }
    }

    fn of(card: &str, dtype: usize) -> Self {
        Self::new(dtype, layouts(card, dtype))
    }

    /// Gives the fault, or says that the result is wrong.
    fn check(&self, gpu: &RawGpu, card: &str) -> Result<(), String> {
        let Registers { dtype, absent_lane, lanes } = &self.registers;
        let words = [&[*dtype as i32, *absent_lane], bytemuck::cast_slice(lanes)].concat();
        let words = gpu.run(&kernel(card), &words)?;
        let mut found = [[i32::MIN; 16]; 16];
        for (places, lane) in
            self.layouts[D].iter().zip(bytemuck::cast_slice::<_, [[i32; 8]; 3]>(&words[2..]))
        {
            places.iter().zip(lane[D]).for_each(|(&[row, column], sum)| found[row][column] = sum);
        }
        if found == self.expected { Ok(()) } else { Err(format!("wrong sums: {found:?}")) }
    }
}

#[test]
fn every_model_has_the_calculator_s_layouts() {
    for (card, builtins) in BUILTINS {
        let gpu = RawGpu::new(card);
        for (dtype, (call, _)) in builtins.into_iter().enumerate() {
            assert_eq!(Product::of(card, dtype).check(&gpu, card), Ok(()), "{call} on {card}");
        }
    }
}

#[test]
fn the_table_of_another_family_or_type_gives_wrong_sums() {
    let gpu = RawGpu::new("gfx1201");
    for (matrix, card, dtype) in [(D, "gfx1100", F16), (A, "gfx1201", INT8), (B, "gfx1201", INT8)] {
        let mut mixed = layouts("gfx1201", F16);
        mixed[matrix] = layouts(card, dtype)[matrix].clone();
        assert_fails(Product::new(F16, mixed).check(&gpu, "gfx1201"), "wrong sums");
    }
}

#[test]
fn a_model_with_two_rows_swapped_gives_wrong_sums() {
    let swapped = "#define __builtin_amdgcn_mfma_f32_16x16x16f16(...) \
                   __builtin_shuffle(__builtin_amdgcn_mfma_f32_16x16x16f16(__VA_ARGS__), (sim::Vector<int, 4>{0, 2, 1, 3}))";
    let gpu = RawGpu::on(Simulator::new("gfx942").planting(swapped), "gfx942");
    assert_eq!(Product::of("gfx942", INT8).check(&gpu, "gfx942"), Ok(()));
    assert_fails(Product::of("gfx942", F16).check(&gpu, "gfx942"), "wrong sums");
}

#[test]
fn on_rdna3_the_second_half_of_a_wavefront_must_repeat_the_operands() {
    for matrix in [A, B] {
        let mut product = Product::of("gfx1100", F16);
        product.registers.lanes[31][matrix][7] ^= 1;
        assert_fails(product.check(&RawGpu::new("gfx1100"), "gfx1100"), "lanes 16 to 31 must repeat");
    }
}

#[test]
fn a_lane_that_misses_the_instruction_is_a_fault() {
    for (card, absent_lane) in [("gfx1201", 31), ("gfx942", 63)] {
        let mut product = Product::of(card, F16);
        product.registers.absent_lane = absent_lane;
        assert_fails(product.check(&RawGpu::new(card), card), "a matrix instruction lacks a lane");
    }
}

#[test]
fn the_builtins_of_another_family_do_not_compile() {
    for (card, other, builtin) in [("gfx1201", "gfx1100", "iu8_w32"), ("gfx942", "gfx90a", "16x16x16i8")] {
        let log = RawGpu::new(card).kernel(&kernel(other)).unwrap_err();
        assert!(log.lines().any(|line| line.contains(builtin) && line.contains("was not declared")), "{log}");
    }
}

#[test]
fn only_cdna2_takes_subnormal_operands_for_zeros() {
    for (card, expected) in [("gfx90a", 0), ("gfx942", 16)] {
        // Each value of A is 2^-15 and each of B is 2^15.
        let lanes = [[[0x0200_0200; 8], [0x7800_7800; 8], [0; 8]]; 64].to_vec();
        let registers = Registers { dtype: F16, absent_lane: -1, lanes };
        let product = Product { registers, expected: [[expected; 16]; 16], layouts: layouts(card, F16) };
        assert_eq!(product.check(&RawGpu::new(card), card), Ok(()), "{card}");
    }
}
