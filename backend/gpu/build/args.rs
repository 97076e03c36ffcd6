//! Makes a Rust twin of each kernel struct whose name ends in `Params`, and of the structs that those hold.
//!
//! A struct's fields come before its first method, as `TYPE NAME, NAME[LENGTH];` lines. Pointers and 64-bit integers
//! become `u64`, and 32-bit integers `u32`. Each file also gets assertions of the sizes and offsets that Rust will
//! use, so that every compiler checks this reading of the source.

use std::collections::BTreeMap;

pub struct Declarations {
    pub rust: String,
    /// To append to each of the files.
    pub checks: Vec<String>,
}

#[derive(Clone, Copy)]
struct Layout {
    size: usize,
    alignment: usize,
}

struct Reader<'a> {
    texts: &'a [String],
    layouts: BTreeMap<String, Layout>,
    out: Declarations,
}

pub fn declare(texts: &[String]) -> Result<Declarations, String> {
    let out = Declarations { rust: String::new(), checks: vec![String::new(); texts.len()] };
    // The driver defines a TMA descriptor, so `vendor` declares it.
    let layouts = [("TensorMap".into(), Layout { size: 128, alignment: 64 })].into();
    let mut reader = Reader { texts, layouts, out };
    let names = texts
        .iter()
        .flat_map(|text| text.lines())
        .filter_map(|line| line.strip_prefix("struct ")?.strip_suffix(" {"));
    for name in names.filter(|name| name.ends_with("Params")) {
        reader.layout(name)?;
    }
    Ok(reader.out)
}

impl Reader<'_> {
    /// Declares the struct, unless it has been.
    fn layout(&mut self, name: &str) -> Result<Layout, String> {
        if let Some(&layout) = self.layouts.get(name) {
            return Ok(layout);
        }
        let (texts, head) = (self.texts, format!("\nstruct {name} {{\n"));
        let found: Vec<_> =
            (0..).zip(texts).filter_map(|(file, text)| Some((file, text.split_once(&head)?.1))).collect();
        let [(file, body)] = found[..] else {
            return Err(format!("{} kernel files define the struct {name}", found.len()));
        };
        let lines =
            body.lines().take_while(|line| !line.contains("GYRE_INLINE") && *line != "};").map(str::trim);

        let (mut fields, mut checks, mut whole) =
            (String::new(), String::new(), Layout { size: 0, alignment: 1 });
        let pad = |fields: &mut String, size: &mut usize, alignment: usize| {
            let bytes = size.next_multiple_of(alignment) - *size;
            fields.extend((bytes > 0).then(|| format!("pub padding_{size}: [u8; {bytes}], ")));
            *size += bytes;
        };
        for line in
            lines.filter(|line| line.ends_with(';') && !line.starts_with("//") && !line.starts_with("static"))
        {
            let (c_type, names) = line
                .trim_start_matches("const ")
                .split_once(' ')
                .ok_or(format!("{name}: `{line}` is no field"))?;
            let scalar = |rust, size| (rust, Layout { size, alignment: size });
            let (rust, item) = match c_type {
                _ if c_type.ends_with('*') => scalar("u64", 8),
                "i64" | "u64" => scalar("u64", 8),
                "int" | "u32" => scalar("u32", 4),
                "double" => scalar("f64", 8),
                "float" => scalar("f32", 4),
                _ => (c_type, self.layout(c_type)?),
            };
            for field in names.trim_end_matches(';').split(", ") {
                let (field, length) = field
                    .strip_suffix(']')
                    .and_then(|it| it.split_once('['))
                    .map_or((field, None), |(a, b)| (a, Some(b)));
                let length = length.map(|length| constant(&texts[file], length)).transpose()?;
                pad(&mut fields, &mut whole.size, item.alignment);
                fields += &length.map_or(format!("pub {field}: {rust}, "), |length| {
                    format!("pub {field}: [{rust}; {length}], ")
                });
                checks += &format!(" && GYRE_OFFSET({name}, {field}) == {}", whole.size);
                whole = Layout {
                    size: whole.size + item.size * length.unwrap_or(1),
                    alignment: whole.alignment.max(item.alignment),
                };
            }
        }
        pad(&mut fields, &mut whole.size, whole.alignment);
        self.out.rust += &format!(
            "#[derive(Clone, Copy, Debug, Pod, Zeroable)]\n#[repr(C)]\npub struct {name} {{ {fields}}}\n"
        );
        self.out.checks[file] += &format!(
            "static_assert(sizeof({name}) == {}{checks}, \"the host's {name} differs\");\n",
            whole.size
        );
        self.layouts.insert(name.into(), whole);
        Ok(whole)
    }
}

/// A number, or the name of one that `text` defines.
fn constant(text: &str, word: &str) -> Result<usize, String> {
    let defined = || text.split_once(&format!(" {word} = "))?.1.split([',', ';']).next()?.parse().ok();
    word.parse().ok().or_else(defined).ok_or(format!("the length {word} is no number"))
}
