//! Finds one turn of the mainloop in AMD's disassembly.

use std::cmp::Reverse;
use std::collections::HashMap;

pub fn multiplies(opcode: &str) -> bool {
    ["v_wmma", "v_mfma", "v_dot"].iter().any(|prefix| opcode.starts_with(prefix))
}

/// Each instruction's opcode, and those that can follow it.
fn control_flow(lines: &[String]) -> Vec<(&str, Vec<usize>)> {
    // Branches count the words of the encodings.
    let mut starts = vec![0];
    for line in lines {
        let encoding = line.split_once("//").unwrap().1.split_whitespace();
        starts
            .push(starts.last().unwrap() + encoding.take_while(|word| !word.starts_with('<')).count() as i64);
    }
    let indices: HashMap<_, _> = starts.iter().zip(0..).collect();
    let instruction = |index: usize| {
        let mut words = lines[index].split_whitespace();
        let opcode = words.next().unwrap();
        let mut target = || {
            let step = words.next().unwrap().parse::<u16>().unwrap().cast_signed();
            indices[&(starts[index + 1] + i64::from(step))]
        };
        let next = match opcode {
            "s_endpgm" => vec![],
            "s_branch" => vec![target()],
            _ if opcode.starts_with("s_cbranch") => vec![index + 1, target()],
            _ => vec![index + 1],
        };
        (opcode, next)
    };
    (0..lines.len()).map(instruction).collect()
}

/// The instructions in reverse postorder, in which only the branch that repeats a loop leads backward.
fn ordered(code: &[(&str, Vec<usize>)]) -> Vec<usize> {
    let (mut seen, mut stack, mut order) = (vec![false; code.len()], vec![(0, 0)], Vec::new());
    while let Some((index, edge)) = stack.pop() {
        seen[index] = true;
        match code[index].1.get(edge) {
            Some(&next) => {
                stack.extend([(index, edge + 1)].into_iter().chain((!seen[next]).then_some((next, 0))))
            }
            None => order.push(index),
        }
    }
    order.reverse();
    order
}

/// The opcodes of the turn of any loop that has a barrier and the most multiplies, and among those the fewest instructions.
/// For a GEMM that is a whole tile's K tile, and for attention a tile with no mask. An inner loop runs once.
pub fn mainloop(lines: &[String]) -> Vec<&str> {
    let code = control_flow(lines);
    let order = ordered(&code);
    let ranks: HashMap<usize, usize> = order.iter().copied().zip(0..).collect();
    let repeats =
        |from: usize| code[from].1.iter().copied().filter(|to| ranks[to] <= ranks[&from]).collect::<Vec<_>>();
    let loops = order.iter().flat_map(|&end| repeats(end).into_iter().map(move |start| (start, end)));
    let turn = |(start, end): (usize, usize)| {
        // The best way to each instruction, with the one before it.
        let mut best = HashMap::from([(start, ((0, Reverse([0, 0])), None))]);
        for &from in &order[ranks[&start]..ranks[&end]] {
            let Some(&((products, Reverse([skips, length])), _)) = best.get(&from) else { continue };
            let products = products + usize::from(multiplies(code[from].0));
            for &to in code[from].1.iter().filter(|to| ranks[to] > ranks[&from]) {
                // Some lane is taken to need the code that a branch skips if none does.
                let skips = skips + usize::from(code[from].0 == "s_cbranch_execz" && to != from + 1);
                let way = ((products, Reverse([skips, length + 1])), Some(from));
                best.entry(to).and_modify(|known| *known = way.max(*known)).or_insert(way);
            }
        }
        let (products, Reverse([_, length])) = best.get(&end)?.0;
        let opcodes: Vec<_> =
            std::iter::successors(Some(end), |index| best[index].1).map(|it| code[it].0).collect();
        opcodes.iter().any(|opcode| opcode.starts_with("s_barrier")).then_some((
            products,
            Reverse(length),
            opcodes,
        ))
    };
    loops.filter_map(turn).max().expect("the kernel has a loop with a barrier").2
}

#[test]
fn a_turn_takes_every_multiply_and_skips_what_a_whole_wavefront_can() {
    let listing = "s_nop 0 // 0; s_barrier // 0; s_cbranch_scc1 2 // 0 <rare>; v_exp_f32 // 0 0; s_cbranch_execz 1 // 0;
        global_load // 0; s_cbranch_vccz 2 // 0; v_wmma // 0 0; s_cbranch_scc0 65526 // 0; global_store // 0;
        s_cbranch_scc0 65523 // 0; s_endpgm // 0";
    let lines: Vec<_> = listing.split(';').map(str::to_owned).collect();
    let mut work = mainloop(&lines);
    work.retain(|opcode| !opcode.starts_with("s_c"));
    assert_eq!(work, ["v_wmma", "global_load", "s_barrier"]);
}
