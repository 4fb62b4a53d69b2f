//! `OBJECT:FUNCTION`, and `--map` rules.

use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};

use super::glob::Glob;

#[derive(Clone, Debug)]
pub struct ProbeSpec {
    text: String,
    /// A path, a short name or `kernel`.
    pub object: String,
    pub selector: Selector,
}

#[derive(Clone, Debug)]
pub enum Selector {
    /// As `nm` prints it.
    Address(u64),
    Name(NameSelector),
}

#[derive(Clone, Debug)]
pub struct NameSelector {
    /// Tried as an exact name first, so that `operator*` means itself.
    pub text: String,
    glob: Option<Glob>,
}

impl NameSelector {
    pub fn is_glob(&self) -> bool {
        self.glob.is_some()
    }

    pub fn glob_matches(&self, name: &str) -> bool {
        self.glob.as_ref().is_some_and(|glob| glob.matches(name))
    }
}

super::displayed_as_typed!(ProbeSpec);

impl ProbeSpec {
    pub fn is_kernel(&self) -> bool {
        self.object == "kernel"
    }
}

impl FromStr for ProbeSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = super::tidy(text)?;
        let is_single =
            |&(at, _): &(usize, &str)| !text[..at].ends_with(':') && !text[at + 1..].starts_with(':');
        let form = "a probe is OBJECT:FUNCTION, such as libfoo:func, './app:gui::*' or kernel:vfs_read";
        let (colon, _) = text
            .match_indices(':')
            .find(is_single)
            .with_context(|| format!("it names no object\n  {form}"))?;
        let (object, function) = (text[..colon].trim(), text[colon + 1..].trim());
        ensure!(!object.is_empty(), "it names no object\n  {form}");
        ensure!(!function.is_empty(), "it names no function\n  to probe them all: '{object}:*'");
        ensure!(object != "usdt", "USDT probes are not supported\n  {form}");
        let selector = match function.strip_prefix("0x").or_else(|| function.strip_prefix("0X")) {
            Some(digits) => match u64::from_str_radix(digits, 16) {
                Ok(address) => Selector::Address(address),
                Err(_) => {
                    bail!("`{function}` is not an address\n  write it in hexadecimal, as `nm` prints it")
                }
            },
            None => {
                let glob = match Glob::new(function) {
                    Ok(Glob::Literal(_)) => None,
                    Err(_) if function.contains("[]") || function.contains("{{") => None,
                    glob => Some(glob?),
                };
                Selector::Name(NameSelector { text: function.to_owned(), glob })
            }
        };
        let object = if object.eq_ignore_ascii_case("kernel") { "kernel" } else { object }.to_owned();
        Ok(Self { text: format!("{object}:{function}"), object, selector })
    }
}

/// `COMPONENT[.PACKAGE]=SPEC`
#[derive(Clone, Debug)]
pub struct MapRule {
    pub component: String,
    pub package: Option<String>,
    pub spec: ProbeSpec,
}

impl FromStr for MapRule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let form = "write COMPONENT[.PACKAGE]=OBJECT:FUNCTION, such as 'gui.form=libfoo:form_*'";
        let (names, spec) =
            super::tidy(text)?.split_once('=').with_context(|| format!("it has no `=`\n  {form}"))?;
        let names: Vec<&str> = names.split('.').map(str::trim).collect();
        let is_name = |name: &&str| !name.is_empty() && !name.contains(['*', '?', '[', '{']);
        ensure!(
            names.len() <= 2 && names.iter().all(is_name),
            "one or two plain names go before the `=`\n  {form}"
        );
        Ok(Self {
            component: names[0].to_owned(),
            package: names.get(1).map(|&name| name.to_owned()),
            spec: spec.parse()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_single_colon_splits() {
        let spec: ProbeSpec = " ./a::b/app : gui::Form::* ".parse().unwrap();
        assert_eq!(
            (spec.object.as_str(), spec.to_string().as_str()),
            ("./a::b/app", "./a::b/app:gui::Form::*")
        );
        assert!(matches!("app:0x1A2b0".parse::<ProbeSpec>().unwrap().selector, Selector::Address(0x1a2b0)));
        assert!("Kernel:vfs_read".parse::<ProbeSpec>().unwrap().is_kernel());
        assert!("app:Grid::operator[]".parse::<ProbeSpec>().is_ok());
    }

    #[test]
    fn bad_probes_say_why() {
        for (spec, why) in [
            ("gui::draw", "no object"),
            ("libfoo:", "'libfoo:*'"),
            ("a:0xzz", "not an address"),
            ("a:[b", "unclosed"),
        ] {
            assert!(spec.parse::<ProbeSpec>().unwrap_err().to_string().contains(why), "{spec}");
        }
        assert!("a.b.c=x:y".parse::<MapRule>().is_err() && "x:y".parse::<MapRule>().is_err());
    }
}
