//! A safe view of a host's tensor.

use std::borrow::Cow;
use std::marker::PhantomData;

use super::*;
use crate::ggml::abi::extensions::{FOUR_BIT_LINEAR, FOUR_BIT_PADDING_WORD, PADDING_WORD};
use crate::ggml::abi::{GGML_MAX_OP_PARAMS, GGML_TENSOR_FLAG_OUTPUT};

/// No system maps its first page.
const FIRST_REAL_ADDRESS: usize = 4096;

/// A tensor that the host lends for the length of one callback. Two are equal if they are the same object.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tensor<'a>(NonNull<abi::Tensor>, PhantomData<&'a abi::Tensor>);

impl<'a> Tensor<'a> {
    /// Borrows a tensor, unless the pointer is null.
    ///
    /// # Safety
    /// The host's tensor, and every tensor that it points to, is valid and unchanged for `'a`.
    pub unsafe fn new(tensor: *const abi::Tensor) -> Option<Self> {
        NonNull::new(tensor.cast_mut()).map(|tensor| Self(tensor, PhantomData))
    }

    fn fields(self) -> &'a abi::Tensor {
        // SAFETY: the promise made to `new`.
        unsafe { self.0.as_ref() }
    }

    /// For the host's own functions.
    pub fn as_ptr(self) -> *mut abi::Tensor {
        self.0.as_ptr()
    }

    pub fn name(self) -> Cow<'a, str> {
        // SAFETY: the name is a C string inside the host's tensor, which the raw pointer covers whole.
        unsafe { CStr::from_ptr((&raw const (*self.0.as_ptr()).name).cast()) }.to_string_lossy()
    }

    /// The op's name. Numbers differ from host to host.
    pub fn op(self) -> &'static str {
        // SAFETY: the number is one that this host put on a tensor, so its table has it.
        unsafe { static_name((ggml().functions.ggml_op_name)(self.fields().op)) }
    }

    /// The host's number for the op.
    pub fn op_number(self) -> c_uint {
        self.fields().op
    }

    /// The op that the application has defined, if this is a node of one.
    pub fn extension(self) -> Option<ExtensionOp> {
        // SAFETY: the tensor is valid.
        unsafe { ggml().extensions.as_ref()?.op_of(self.as_ptr()) }
    }

    /// The name of an extension, or of the function that a `UNARY` or `GLU` op applies, and any other op's own name.
    pub fn variant(self) -> &'static str {
        if let Some((name, _)) = self.extension().and_then(ExtensionOp::definition) {
            return name;
        }
        // SAFETY: the tensor is valid.
        unsafe { static_name((ggml().functions.ggml_op_desc)(self.0.as_ptr())) }
    }

    pub fn parameters(self) -> &'a [i32; GGML_MAX_OP_PARAMS / size_of::<i32>()] {
        &self.fields().op_params
    }

    pub fn source(self, index: usize) -> Option<Self> {
        // SAFETY: the promise made to `new` covers the sources.
        unsafe { Self::new(self.fields().src[index]) }
    }

    pub fn sources(self) -> impl Iterator<Item = Self> {
        (0..GGML_MAX_SRC).filter_map(move |index| self.source(index))
    }

    /// The tensor whose memory this one is: itself, unless it is a view or the result of an in-place op.
    pub fn owner(self) -> Self {
        // SAFETY: the promise made to `new` covers the tensor that this one is a view of.
        unsafe { Self::new(self.fields().view_src) }.unwrap_or(self)
    }

    /// Whether it has nothing to compute. Its readers see it as an address and strides.
    pub fn is_leaf_or_view(self) -> bool {
        matches!(self.op(), "NONE" | "PERMUTE" | "RESHAPE" | "TRANSPOSE" | "VIEW")
    }

    /// Whether its op writes another tensor's memory.
    pub fn is_in_place(self) -> bool {
        self.owner() != self && !self.is_leaf_or_view()
    }

    /// Whether it is a scheduler's copy of an input, for the backend of this name. Only its name tells.
    pub fn is_copy_for(self, backend: &str) -> bool {
        self.name().strip_prefix(backend).is_some_and(|rest| rest.starts_with('#'))
    }

    /// Whether it has the layout and the name, perhaps cut short, that a scheduler gives its copies of `original`.
    pub fn may_be_copy_of(self, original: Self) -> bool {
        let is_named_after = |(_, rest): (&str, &str)| {
            let whole = format!("{}#", original.name());
            rest.starts_with(&whole) || whole.starts_with(rest)
        };
        self.has_layout_of(original) && self.name().split_once('#').is_some_and(is_named_after)
    }

    pub fn has_layout_of(self, other: Self) -> bool {
        let layout = |tensor: Self| (tensor.fields().type_, tensor.fields().ne, tensor.fields().nb);
        layout(self) == layout(other)
    }

    /// The address of the host's struct.
    pub fn identity(self) -> usize {
        self.0.addr().get()
    }

    pub fn is_output(self) -> bool {
        self.fields().flags & GGML_TENSOR_FLAG_OUTPUT != 0
    }

    pub fn is_marked_for_computing(self) -> bool {
        self.fields().flags & GGML_TENSOR_FLAG_COMPUTE != 0
    }

    pub fn is_empty(self) -> bool {
        self.fields().ne.contains(&0)
    }

    /// A negative size becomes one so large that it is refused.
    pub fn shape(self) -> [usize; 4] {
        self.fields().ne.map(|size| size as usize)
    }

    /// Tells it from the other results of a graph whose first node is at `origin`, wherever the host has built that
    /// graph. Leaves all give the same word, and differ by their data.
    pub fn place_in_graph(self, origin: usize) -> usize {
        if self.fields().op == GGML_OP_NONE { usize::MAX } else { self.identity().wrapping_sub(origin) }
    }

    /// Appends all that says what this tensor is and where, so that equal words mean an equal operand.
    pub fn identify(self, origin: usize, words: &mut Vec<usize>) {
        let fields = self.fields();
        words.extend([
            self.place_in_graph(origin),
            fields.data.addr(),
            fields.view_offs,
            self.buffer_type().map_or(0, |it| it.addr()),
            fields.type_ as usize,
            fields.op as usize,
        ]);
        words.extend(self.shape());
        words.extend(fields.nb);
    }

    /// Appends all that [`Self::desc`] depends on.
    pub fn describe(self, words: &mut Vec<usize>) {
        words.extend([self.fields().type_ as usize, self.aligning_offset() % TensorDesc::FULL_ALIGNMENT]);
        words.extend(self.shape());
        words.extend(self.fields().nb);
    }

    /// Appends the op's parameters, without the padding in which a host may leave garbage.
    pub fn write_parameters(self, words: &mut Vec<usize>) {
        let mut parameters = *self.parameters();
        if self.extension().is_some() {
            parameters[PADDING_WORD] = 0;
            if self.variant() == FOUR_BIT_LINEAR {
                parameters[FOUR_BIT_PADDING_WORD] = 0;
            }
        }
        let pairs = parameters.as_chunks().0.iter();
        words.extend(pairs.map(|&[low, high]| (high as usize) << 32 | low.cast_unsigned() as usize));
    }

    pub fn dtype(self) -> Result<DType, Refusal> {
        // SAFETY: the number is one that this host put on a tensor, so its table has it.
        let name = unsafe { static_name((ggml().functions.ggml_type_name)(self.fields().type_)) };
        let known = DType::ALL.iter().copied().find(|dtype| dtype.name() == name);
        known.ok_or_else(|| Refusal::parameter("a tensor's type", "one that gyre knows", name))
    }

    /// Whether it has its address. The support check sees tensors before they have memory, when that is null or, in
    /// stable-diffusion.cpp, a placeholder.
    fn is_placed(self) -> bool {
        self.data().addr() >= self.fields().view_offs.saturating_add(FIRST_REAL_ADDRESS)
    }

    /// A number that is aligned as the data is, or will be. Allocators align all but a view's own offset.
    fn aligning_offset(self) -> usize {
        if self.is_placed() { self.data().addr() } else { self.fields().view_offs }
    }

    pub fn desc(self) -> Result<TensorDesc, Refusal> {
        TensorDesc::strided(self.dtype()?, self.shape(), self.fields().nb, self.aligning_offset())
    }

    /// Whether both have memory, and share some of it.
    pub fn overlaps(self, other: Self) -> bool {
        let starts_before_end = |a: Self, b: Self| a.is_placed() && a.data().addr() < b.addresses().end;
        starts_before_end(self, other) && starts_before_end(other, self)
    }

    /// The first byte, in the address space of the tensor's buffer. Null until the tensor is allocated.
    pub fn data(self) -> *mut u8 {
        self.fields().data.cast()
    }

    /// Bytes from the first to the last.
    pub fn span(self) -> usize {
        // SAFETY: the tensor is valid.
        unsafe { (ggml().functions.ggml_nbytes)(self.0.as_ptr()) }
    }

    pub fn addresses(self) -> Range<usize> {
        self.data().addr()..self.data().addr() + self.span()
    }

    /// The buffer that holds the data, if there is one yet.
    pub fn buffer(self) -> Option<NonNull<abi::Buffer>> {
        NonNull::new(self.owner().fields().buffer)
    }

    /// Whether it has memory that the processor can read.
    pub fn is_in_host_memory(self) -> bool {
        // SAFETY: a valid tensor's buffer type is valid.
        let is_host = |buffer_type| unsafe { (ggml().functions.ggml_backend_buft_is_host)(buffer_type) };
        self.is_placed() && self.buffer_type().is_some_and(is_host)
    }

    pub fn buffer_type(self) -> Option<*mut abi::BufferType> {
        // SAFETY: a valid tensor's buffer is valid.
        self.buffer()
            .map(|buffer| unsafe { (ggml().functions.ggml_backend_buffer_get_type)(buffer.as_ptr()) })
    }
}
