//! Finds one turn of the mainloop in AMD's disassembly.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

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

/// The opcodes of the shortest turn of any loop that has a barrier and `products` multiplies, or else as many as it can. An
/// inner loop runs once.
pub fn mainloop(lines: &[String], products: Option<usize>) -> Vec<&str> {
    let code = control_flow(lines);
    let order = ordered(&code);
    let ranks: HashMap<usize, usize> = order.iter().copied().zip(0..).collect();
    let repeats =
        |from: usize| code[from].1.iter().copied().filter(|to| ranks[to] <= ranks[&from]).collect::<Vec<_>>();
    let loops = order.iter().flat_map(|&end| repeats(end).into_iter().map(move |start| (start, end)));
    let turn = |(start, end): (usize, usize)| {
        // For each instruction and each count of multiplies before it: the cost of the best way there, and its last step.
        let mut best = HashMap::from([(start, BTreeMap::from([(0, ([0, 0], None))]))]);
        for &from in &order[ranks[&start]..ranks[&end]] {
            for (count, ([skips, length], _)) in best.get(&from).cloned().unwrap_or_default() {
                for &to in code[from].1.iter().filter(|to| ranks[to] > ranks[&from]) {
                    // Some lane is taken to need the code that a branch skips if none does.
                    let skips = skips + usize::from(code[from].0 == "s_cbranch_execz" && to != from + 1);
                    let way = ([skips, length + 1], Some((from, count)));
                    let known =
                        best.entry(to).or_default().entry(count + usize::from(multiplies(code[from].0)));
                    known.and_modify(|known| *known = way.min(*known)).or_insert(way);
                }
            }
        }
        let count = *best.get(&end)?.keys().rfind(|&&count| products.is_none_or(|it| it == count))?;
        let steps = std::iter::successors(Some((end, count)), |(index, count)| best[index][count].1);
        let opcodes: Vec<_> = steps.map(|(index, _)| code[index].0).collect();
        opcodes.iter().any(|opcode| opcode.starts_with("s_barrier")).then_some((
            count,
            Reverse(opcodes.len()),
            opcodes,
        ))
    };
    loops.filter_map(turn).max().expect("the kernel has such a loop").2
}

#[test]
fn a_turn_takes_every_multiply_and_skips_what_a_whole_wavefront_can() {
    let listing = "s_nop 0 // 0; s_barrier // 0; s_cbranch_scc1 2 // 0 <rare>; v_exp_f32 // 0 0; s_cbranch_execz 1 // 0;
        global_load // 0; s_cbranch_vccz 2 // 0; v_wmma // 0 0; s_cbranch_scc0 65526 // 0; global_store // 0;
        s_cbranch_scc0 65523 // 0; s_endpgm // 0";
    let lines: Vec<_> = listing.split(';').map(str::to_owned).collect();
    let mut work = mainloop(&lines, None);
    work.retain(|opcode| !opcode.starts_with("s_c"));
    assert_eq!(work, ["v_wmma", "global_load", "s_barrier"]);
    assert!(!mainloop(&lines, Some(0)).contains(&"v_wmma"));
}
