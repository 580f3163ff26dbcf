//! Writes loops out in a kernel's text.
//!
//! WGSL has no way to ask for it, and NVIDIA's driver does not unroll loops over cooperative matrices by itself. It
//! then keeps arrays of them in memory, which makes a product six times as slow.

/// Repeats each block that starts with the line `@unroll for (var NAME = 0u; NAME < COUNT; NAME++) {`, and ends with a
/// brace of the same indentation. `COUNT` is a constant that is made of others by `*` and `/`, without brackets.
///
/// Any other use of the mark stays in the text, where the compiler refuses it.
pub fn unroll(source: &str) -> String {
    let mut text = String::new();
    write(&source.lines().collect::<Vec<_>>(), source, &mut text);
    text
}

fn write(mut lines: &[&str], source: &str, text: &mut String) {
    while let [line, rest @ ..] = lines {
        let Some((name, count, length)) = marked_loop(line, rest, source) else {
            text.extend([line, "\n"]);
            lines = rest;
            continue;
        };
        for index in 0..count {
            *text += &format!("{{ let {name} = {index}u;\n");
            write(&rest[..length], source, text);
            *text += "}\n";
        }
        lines = &rest[length + 1..];
    }
}

/// The variable, the turns and the number of lines in the body.
fn marked_loop<'a>(line: &'a str, rest: &[&str], source: &str) -> Option<(&'a str, usize, usize)> {
    let (indentation, header) = line.split_once("@unroll for (var ")?;
    let (name, header) = header.split_once(" = 0u; ")?;
    let count = header.strip_prefix(&format!("{name} < "))?.strip_suffix(&format!("; {name}++) {{"))?;
    let length = rest.iter().position(|line| line.strip_prefix(indentation) == Some("}"))?;
    Some((name, evaluate(count, source)?, length))
}

fn evaluate(expression: &str, source: &str) -> Option<usize> {
    match expression.rsplitn(3, ' ').collect::<Vec<_>>()[..] {
        [right, "*", left] => Some(evaluate(left, source)? * evaluate(right, source)?),
        [right, "/", left] => evaluate(left, source)?.checked_div(evaluate(right, source)?),
        [word] => word.trim_end_matches('u').parse().ok().or_else(|| {
            let (_, definition) = source.split_once(&format!("const {word} = "))?;
            evaluate(definition.split_once(';')?.0, source)
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_loops_are_written_out() {
        let constants = "const A = 3u;\nconst B = A * 3u / 4u;\n";
        let inner = "  @unroll for (var j = 0u; j < 1u; j++) {\n    f(i, j);\n  }\n";
        let source = format!("{constants}@unroll for (var i = 0u; i < B; i++) {{\n{inner}}}\ng();\n");
        let turn = |index| format!("{{ let i = {index}u;\n{{ let j = 0u;\n    f(i, j);\n}}\n}}\n");
        assert_eq!(unroll(&source), format!("{constants}{}{}g();\n", turn(0), turn(1)));
    }

    #[test]
    fn a_count_that_is_not_understood_keeps_its_mark() {
        let source = "const A = 1u + 2u;\n@unroll for (var i = 0u; i < A; i++) {\n}\n";
        assert_eq!(unroll(source), source);
    }
}
