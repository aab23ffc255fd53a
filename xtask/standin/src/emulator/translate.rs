//! Turns one of CubeCL's CUDA kernels into C++ for the host.
//!
//! The text is kept, line for line. Only its subscripts, its inline PTX and its signature are
//! rewritten, and anything in them that is not understood is an error.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::{Captures, Regex};

type Result<T> = std::result::Result<T, String>;

macro_rules! regex {
    ($pattern:expr) => {{
        static REGEX: LazyLock<Regex> = LazyLock::new(|| Regex::new($pattern).unwrap());
        &*REGEX
    }};
}

/// Each scalar's name without any `u` in front, its bytes, and whether it is a float.
const SCALARS: [(&str, usize, bool); 10] = [
    ("__half", 2, true),
    ("__nv_bfloat16", 2, true),
    ("float", 4, true),
    ("double", 8, true),
    ("bool", 1, false),
    ("int8", 1, false),
    ("int16", 2, false),
    ("int32", 4, false),
    ("int64", 8, false),
    ("cuda::barrier", 8, false),
];

/// An entry of the kernel's table of arrays. `start` and `bytes` are C++.
struct Array {
    name: String,
    item: String,
    is_writable: bool,
    is_on_host: bool,
    start: String,
    bytes: String,
}

impl Array {
    fn initialiser(&self) -> Result<String> {
        let Self { name, item, is_writable, is_on_host, .. } = self;
        let scalar = SCALARS.iter().find(|own| item.trim_start_matches('u').starts_with(own.0));
        let (_, bytes, is_float) = scalar.ok_or(format!("not emulated: the type {item}"))?;
        Ok(format!(r#"{{"{name}", {bytes}, {is_float}, {is_writable}, {is_on_host}}}"#))
    }
}

struct Parameter<'a> {
    /// With any `const` and `*`.
    kind: String,
    name: &'a str,
}

impl<'a> Parameter<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let is_hint = |word: &&str| ["__restrict__", "__grid_constant__"].contains(word);
        let mut words: Vec<_> = text.split_whitespace().filter(|word| !is_hint(word)).collect();
        Some(Self { name: words.pop()?, kind: words.join(" ") })
    }

    fn declaration(&self) -> String {
        format!("{}{} {}", self.kind, if self.kind.ends_with('*') { "" } else { "&" }, self.name)
    }

    /// If the kernel `has_lengths`, they are the first words of `static_meta`.
    fn array(&self, has_lengths: bool) -> Array {
        let Self { kind, name } = self;
        let by_value = Array {
            name: name.to_string(),
            item: "uint8".into(),
            is_writable: false,
            is_on_host: true,
            start: format!("&{name}"),
            bytes: format!("sizeof {name}"),
        };
        if kind.ends_with("CUtensorMap") {
            let (start, bytes) = (format!("{name}.opaque[0]"), format!("{name}.opaque[1]"));
            return Array { is_on_host: false, start, bytes, ..by_value };
        }
        let Some(item) = kind.strip_suffix('*') else { return by_value };
        let bytes = match name.strip_prefix("buffer_").filter(|_| has_lengths) {
            Some(number) => format!("info.static_meta[{number}] * sizeof *{name}"),
            None => "emu::UNKNOWN".into(),
        };
        Array {
            item: item.trim_start_matches("const ").into(),
            is_writable: !kind.starts_with("const "),
            is_on_host: false,
            start: name.to_string(),
            bytes,
            ..by_value
        }
    }
}

fn shared_arrays(body: &str) -> impl Iterator<Item = Array> {
    let declaration = regex!(
        r"// Shared array size: \d+, (\d+) bytes\n(\S+) \*(\w+) = \S+\(&dynamic_shared_mem\[(\d+)\]\);"
    );
    declaration.captures_iter(body).map(|found| Array {
        name: found[3].into(),
        item: found[2].into(),
        is_writable: true,
        is_on_host: false,
        start: format!("emu_shared() + {}", &found[4]),
        bytes: found[1].into(),
    })
}

/// Replaces each match, and keeps what follows it on its line.
fn rewrite(
    text: &str,
    pattern: &Regex,
    with: impl Fn(&Captures) -> Result<String>,
) -> Result<String> {
    let (mut rewritten, mut done) = (String::new(), 0);
    for found in pattern.captures_iter(text) {
        let (whole, new) = (found.get_match(), with(&found)?);
        let lost = whole.as_str().matches('\n').count() - new.matches('\n').count();
        rewritten.extend([&text[done..whole.start()], &new, &"\n".repeat(lost)]);
        done = whole.end();
    }
    Ok(rewritten + &text[done..])
}

/// The call that stands for an `asm` statement, of which `found` has the text and the operands.
fn inline_ptx(found: &Captures) -> Result<String> {
    let strings = regex!(r#""((?:[^"\\]|\\.)*)""#).captures_iter(&found[1]);
    let text: String = strings.map(|string| string[1].to_owned()).collect();
    let names = regex!(r#""[=+]?\w"\((\w+)\)"#).captures_iter(&found[2]);
    let names: Vec<_> = names.map(|name| name[1].to_owned()).collect();
    let numbered = |number: Captures| names.get(number[1].parse::<usize>().ok()?);
    let mut operands: Vec<_> =
        regex!(r"%(\d+)").captures_iter(&text).filter_map(numbered).collect();

    let mma =
        regex!(r"^mma\.sync\.aligned\.m16n8k(\d+)\.row\.col\.f32\.(tf32|bf16|f16)\.\w+\.f32 ");
    let moves = regex!(r"^(ld|st)matrix\.sync\.aligned\.m8n8\.x(\d)(\.trans)?\.shared::cta\.b16 ");
    let call = if let Some(mma) = mma.captures(&text) {
        format!("emu_mma(emu::Type::{}, {}", mma[2].to_uppercase(), &mma[1])
    } else if let Some(moves) = moves.captures(&text) {
        let (stores, transposes) = (&moves[1] == "st", moves.get(3).is_some());
        let address = operands.remove(if stores { 0 } else { operands.len() - 1 });
        format!("emu_move_matrices({stores}, {}, {transposes}, {address}", &moves[2])
    } else if text.contains("elect.sync") {
        return Ok(format!("{} = emu_elect(__LINE__);", operands[0]));
    } else {
        return Err(format!("not emulated: {text}"));
    };
    let registers: Vec<_> = operands.iter().map(|name| format!("(void *)&{name}")).collect();
    Ok(format!("void *registers[] = {{{}}}; {call}, registers, line);", registers.join(", ")))
}

/// Sends each subscript through the checks.
struct Subscripts<'a> {
    /// For each name of a tensor or shared array, or of a view of one, its place in the table.
    owners: HashMap<&'a str, usize>,
    /// The same for local arrays, with the array's own name and its length in this view, if known.
    locals: HashMap<&'a str, (&'a str, usize)>,
}

impl<'a> Subscripts<'a> {
    fn new(body: &'a str, arrays: &'a [Array]) -> Result<Self> {
        let mut owners: HashMap<_, _> = arrays.iter().map(|array| &*array.name).zip(0..).collect();
        let mut locals = HashMap::new();
        for found in regex!(r"(?m)^[\w:<>]+ (l_arr_\d+)\[(\d+)\];").captures_iter(body) {
            let [name, length] = found.extract().1;
            locals.insert(name, (name, length.parse().unwrap_or(0)));
        }
        for found in regex!(r"\*(\w+) = reinterpret_cast<[^>]*>\((\w+)\);").captures_iter(body) {
            let [view, name] = found.extract().1;
            if let Some(&owner) = owners.get(name) {
                owners.insert(view, owner);
            } else {
                let (local, _) =
                    *locals.get(name).ok_or(format!("not understood: {}", &found[0]))?;
                locals.insert(view, (local, 0));
            }
        }
        Ok(Self { owners, locals })
    }

    fn checked(&self, body: &str) -> Result<String> {
        // An index is a variable, a constant, or an element of `info`.
        let stores = regex!(r"([\w.]+)\[((?:[^\[\]]|\[[^\]]*\])+)\] = ([^;]*);");
        let body = rewrite(body, stores, |found| {
            let (whole, [name, index, value]) = found.extract();
            let Some(owner) = self.owners.get(name) else { return Ok(whole.into()) };
            Ok(format!("EMU_WRITE({owner}, {name}, {index}, {})", value.replace('\n', " ")))
        })?;
        rewrite(&body, regex!(r"([\w.]+)\[((?:[^\[\]]|\[[^\]]*\])+)\]"), |found| self.read(found))
    }

    fn read(&self, found: &Captures) -> Result<String> {
        let (whole, [name, index]) = found.extract();
        if let Some(owner) = self.owners.get(name) {
            return Ok(format!("EMU_READ({owner}, {name}, {index})"));
        }
        if let Some(&(local, length)) = self.locals.get(name) {
            let constant = regex!(r"^u?int\d+\((\d+)\)$").captures(index);
            let is_within = constant.is_some_and(|n| n[1].parse().is_ok_and(|n: usize| n < length));
            // A bare number is the array's declaration, or one of CubeCL's own constants.
            if is_within || index.parse::<usize>().is_ok() {
                return Ok(whole.into());
            }
            return Ok(format!("EMU_LOCAL({local}, {name}, {index})"));
        }
        if name.contains('.') || regex!(r"^(dynamic_shared_mem|arrays_\d+)$").is_match(name) {
            return Ok(whole.into());
        }
        Err(format!("not understood: {whole}"))
    }
}

/// `file` names the source in the findings.
pub fn translate(source: &str, file: &str) -> Result<String> {
    let cooperates = regex!(r"__sync|_sync\(|__activemask|\basm\b|cuda::barrier").is_match(source);
    let source = regex!(r"(?m)^#include .*").replace_all(source, "");
    let asm = regex!(r#"asm(?: volatile)?\(\s*((?:"(?:[^"\\]|\\.)*"\s*)+):([^;]*)\);"#);
    let source = rewrite(&source, asm, inline_ptx)?;
    // The functions around inline PTX get their caller's line.
    let source = regex!(r"(?m)^(__(?:mma|ldmatrix|stmatrix)_\w+\([^)]*)\) \{")
        .replace_all(&source, "$1, EMU_LINE) {");

    let signature =
        regex!(r#"extern "C" __global__ void __launch_bounds__\((\d+)\) ?(\w+) \(([^)]*)\)"#);
    let signature = signature.captures(&source).ok_or("it has no kernel")?;
    let (whole, [bound, name, parameters]) = signature.extract();
    let (head, body) =
        (&source[..signature.get_match().start()], &source[signature.get_match().end()..]);
    let parameters: Vec<_> = parameters.split(',').filter_map(Parameter::parse).collect();
    let has_lengths = head.contains("static_meta[");
    let passed = parameters.iter().map(|parameter| parameter.array(has_lengths));
    let arrays: Vec<_> = passed.chain(shared_arrays(body)).collect();
    let body = regex!(r"extern __shared__ .* dynamic_shared_mem\[\];")
        .replace(body, "uint8 *dynamic_shared_mem = emu_shared();");
    let body = Subscripts::new(&body, &arrays)?.checked(&body)?;

    let table = arrays.iter().map(Array::initialiser).collect::<Result<Vec<_>>>()?.join(", ");
    let declared = Vec::from_iter(parameters.iter().map(Parameter::declaration)).join(", ");
    let argument = |(at, own): (usize, &Parameter)| format!("*({} *)arguments[{at}]", own.kind);
    let arguments = Vec::from_iter(parameters.iter().enumerate().map(argument)).join(", ");
    let bind = |(at, Array { start, bytes, .. }): (usize, &Array)| {
        format!("emu_arrays[{at}].start = (size_t)({start}); emu_arrays[{at}].bytes = {bytes};\n")
    };
    let binds: String = arrays.iter().enumerate().map(bind).collect();
    let (count, same_lines) = (arrays.len(), "\n".repeat(whole.matches('\n').count()));
    Ok(format!(
        r#"#line 1 "{file}"
{head}static emu::Array emu_arrays[] = {{{table}}}; static void emu_body({declared}, EMU_PLACE){same_lines}{body}
static void emu_bind({declared}) {{ {binds} }}
extern "C" const emu::Kernel emu_kernel = {{
    "{name}", "{file}", {bound}, {cooperates}, emu_arrays, {count},
    [](void **arguments) {{ emu_bind({arguments}); }},
    [](void **arguments, const uint3 *at) {{ emu_body({arguments}, at[0], at[1], at[2], at[3]); }},
}};
"#
    ))
}
