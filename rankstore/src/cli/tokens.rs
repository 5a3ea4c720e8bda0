//! The file of `serve --tokens`. Any word of it may be a token, so no error quotes one that is not a tenant's name.

use std::ops::Range;
use std::path::Path;

use toml::de::{DeTable, DeValue};

use super::serve::parse_memory;
use crate::{Error, ErrorKind, Result, Tenants};

const EXAMPLE: &str = "write [NAME], and below it token = \"...\"";

/// Where in the text, and what is wrong there.
type Mistake = (Range<usize>, String);

pub fn read(path: &Path) -> Result<Tenants> {
    // What is no file may be a token that was given to the wrong flag or variable.
    let is_safe_to_show = path.exists() || path.extension().is_some_and(|end| end == "toml");
    let file = match is_safe_to_show {
        true => path.display().to_string(),
        false => "the file that --tokens names".into(),
    };
    let invalid = |message| Error::new(ErrorKind::InvalidArgument, message);
    let text = std::fs::read_to_string(path)
        .map_err(|cause| invalid(format!("cannot read {file}")).with_source(cause))?;
    parse(&text).map_err(|(place, mistake)| {
        let before = text.bytes().take(place.start);
        let line = 1 + before.filter(|byte| *byte == b'\n').count();
        invalid(format!("{file}, line {line}: {mistake}"))
    })
}

fn parse(text: &str) -> Result<Tenants, Mistake> {
    let file = DeTable::parse(text).map_err(|error| {
        // A token without quotes passes for a bad number, and the parser's words alone would mislead.
        let mistake = format!("{}; {EXAMPLE}, with the quotes", error.message());
        (error.span().unwrap_or_default(), mistake)
    })?;
    let mut sections = Vec::from_iter(file.get_ref());
    if sections.is_empty() {
        return Err((0..0, format!("there is no tenant; {EXAMPLE}")));
    }
    sections.sort_by_key(|(name, _)| name.span().start);
    let mut tenants = Tenants::default();
    for (name, section) in sections {
        let DeValue::Table(fields) = section.get_ref() else {
            return Err((
                name.span(),
                format!("this is outside any tenant; {EXAMPLE}"),
            ));
        };
        let (token, quota) = parse_tenant(fields)?;
        let token = token.ok_or((name.span(), format!("this tenant has no token; {EXAMPLE}")))?;
        (tenants.add(name.get_ref(), token, quota))
            .map_err(|error| (name.span(), error.to_string()))?;
    }
    Ok(tenants)
}

fn parse_tenant<'a>(fields: &'a DeTable<'_>) -> Result<(Option<&'a str>, Option<usize>), Mistake> {
    let (mut token, mut quota) = (None, None);
    for (key, value) in fields {
        let mistake = |what: &str| (key.span(), what.to_owned());
        let size = |text| parse_memory(text).map_err(|hint| mistake(&format!("bad quota; {hint}")));
        match (&**key.get_ref(), value.get_ref()) {
            ("token", DeValue::String(text)) => token = Some(&**text),
            ("quota", DeValue::String(text)) => quota = Some(size(text)?),
            ("quota", DeValue::Integer(bytes)) if bytes.radix() == 10 => {
                quota = Some(size(bytes.as_str())?);
            }
            ("token" | "quota", _) => return Err(mistake("put the value in quotes")),
            (_, DeValue::Table(_)) => {
                return Err(mistake(
                    "a tenant has no sections; put a name with a dot in quotes",
                ));
            }
            _ => return Err(mistake("a tenant has only the keys token and quota")),
        }
    }
    Ok((token, quota))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(text: &str) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        format!("{:?}", read(file.path()))
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = outcome("[vision]\ntoken = \"hunter2\"\nquota = \"1MiB\"\n");
        assert!(
            clean.contains("1048576") && !clean.contains("hunter2"),
            "{clean}"
        );
        for text in [
            "\u{feff}# Teams\r\n[ vision ]\r\nquota=1_048_576\r\ntoken=' hunter2 '",
            "vision = { token = \"hunter2\", quota = \" 1 Mi\" }",
        ] {
            assert_eq!(outcome(text), clean);
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_without_a_token() {
        for (text, expected) in [
            ("# none yet", "line 1: there is no tenant"),
            ("\nhunter2\n", "line 2: "),
            (
                "[a]\ntoken = hunter2",
                "line 2: string values must be quoted",
            ),
            ("[a]\ntoken = \"hunter2", "line 2: "),
            ("[a]\ntoken = 6e1c0e5b", "quotes"),
            ("[a]\n\ntoken = 1234", "line 3: put the value in quotes"),
            ("a = \"hunter2\"", "line 1: this is outside any tenant"),
            (
                "[a]\ntoken = 'x'\nhunter2 = 'a'",
                "line 3: a tenant has only",
            ),
            ("[a]\ntoken = 'x'\nquota = 'hunter2'", "line 3: bad quota"),
            ("[a]\ntoken = 'x'\nquota = 512", "line 3: bad quota"),
            (
                "[a]\ntoken = 'x'\n[hunter2]",
                "line 3: this tenant has no token",
            ),
            ("[a]\ntoken = ' '", "line 1: a has a blank token"),
            (
                "[a.b]\ntoken = 'hunter2'",
                "line 1: a tenant has no sections",
            ),
            ("['a/b']\ntoken = 'hunter2'", "line 1: a tenant's name is"),
            (
                "[a]\ntoken = 'x'\n[a]\ntoken = 'hunter2'",
                "line 3: duplicate key",
            ),
            (
                "[b]\ntoken = 'hunter2'\n[a]\ntoken = 'hunter2'",
                "line 3: a has the token of b",
            ),
        ] {
            let outcome = outcome(text);
            assert!(
                outcome.contains(expected) && !outcome.contains("hunter2"),
                "{text}: {outcome}"
            );
        }
        assert!(
            !read(Path::new("hunter2"))
                .unwrap_err()
                .to_string()
                .contains("hunter2")
        );
    }
}
