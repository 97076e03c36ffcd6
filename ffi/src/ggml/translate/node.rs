//! Reads a node's sources and parameters, and notices those that nobody read.

use super::*;
use crate::ggml::abi::GGML_MAX_SRC;

/// A node being translated. Each source that is taken becomes the op's next input.
pub struct Node<'a> {
    tensor: Tensor<'a>,
    inputs: Vec<Tensor<'a>>,
    /// One bit for each index.
    sources_read: u32,
    parameters_read: u32,
    parts: Vec<Part>,
}

impl<'a> Node<'a> {
    pub fn new(tensor: Tensor<'a>) -> Self {
        Self { tensor, inputs: Vec::new(), sources_read: 0, parameters_read: 0, parts: Vec::new() }
    }

    /// Takes a source that the op cannot do without.
    pub fn input(&mut self, index: usize, role: &'static str) -> Result<Tensor<'a>, Refusal> {
        self.optional_input(index).ok_or(Refusal::Layout { operand: role, required: "a tensor of its own" })
    }

    /// Takes the first sources, one for each of `roles`.
    pub fn inputs(&mut self, roles: &[&'static str]) -> Result<(), Refusal> {
        roles.iter().enumerate().try_for_each(|(index, role)| self.input(index, role).map(drop))
    }

    /// Takes a source if it is there.
    pub fn optional_input(&mut self, index: usize) -> Option<Tensor<'a>> {
        self.sources_read |= 1 << index;
        let source = self.tensor.source(index);
        self.inputs.extend(source);
        source
    }

    /// The node's own tensor.
    pub fn result(&self) -> Tensor<'a> {
        self.tensor
    }

    /// Passes over a source that only says where the result goes, or how large it is.
    pub fn skip_source(&mut self, index: usize) {
        self.sources_read |= 1 << index;
    }

    /// Takes the node's own memory as an input, for an op that updates it.
    pub fn update(&mut self) {
        self.inputs.push(self.tensor);
    }

    /// Narrows the op's next result to a part of the node's tensor, which starts `offset` bytes into it.
    pub fn write_part(
        &mut self,
        shape: [usize; 4],
        strides: [usize; 4],
        offset: usize,
    ) -> Result<(), Refusal> {
        let whole = self.tensor.desc()?;
        let desc = TensorDesc::strided(whole.dtype(), shape, strides, offset | whole.alignment())?;
        let fits = offset.saturating_add(desc.span()) <= whole.span();
        Refusal::check_layout(fits, "the part that is written", "within its tensor")?;
        self.parts.push(Part { desc, offset });
        Ok(())
    }

    /// Reads a parameter that is 0 or 1.
    pub fn flag(&mut self, index: usize, name: &'static str) -> Result<bool, Refusal> {
        self.allow(index, name, &[1]).map(|()| self.integer(index) == 1)
    }

    pub fn integer(&mut self, index: usize) -> i32 {
        self.parameters_read |= 1 << index;
        self.tensor.parameters()[index]
    }

    pub fn float(&mut self, index: usize) -> f32 {
        f32::from_bits(self.integer(index).cast_unsigned())
    }

    /// Reads a parameter that changes nothing as long as it is unset or one of `values`.
    pub fn allow(&mut self, index: usize, name: &'static str, values: &[i32]) -> Result<(), Refusal> {
        let value = self.integer(index);
        Refusal::check_parameter(value == 0 || values.contains(&value), name, "one that gyre honours", value)
    }

    /// The name of the function that a `UNARY` or `GLU` op applies, which its first parameter numbers.
    pub fn variant(&mut self) -> &'static str {
        self.integer(0);
        self.tensor.variant()
    }

    /// The operation, provided that everything left unread is empty.
    pub fn finish(self, op: Op) -> Result<Operation<'a>, Refusal> {
        let unread = |mask: u32, index: usize| mask & (1 << index) == 0;
        let unknown = |name, found| Err(Refusal::Parameter { name, allowed: "unset", found });
        for index in (0..GGML_MAX_SRC).filter(|&index| unread(self.sources_read, index)) {
            if self.tensor.source(index).is_some() {
                return unknown("an unknown source", format!("src[{index}]"));
            }
        }
        for (index, &value) in self.tensor.parameters().iter().enumerate() {
            if value != 0 && unread(self.parameters_read, index) {
                return unknown("an unknown parameter", format!("op_params[{index}] = {value}"));
            }
        }
        Ok(Operation { op, inputs: self.inputs, output: self.tensor, parts: self.parts })
    }
}
