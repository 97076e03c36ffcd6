//! gyre's chores: hosts, toolchains and checks.

fn main() {}
